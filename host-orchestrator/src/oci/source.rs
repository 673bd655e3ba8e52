//! Where an image comes from.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Error, TAG};
use crate::system::tool;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A layout folder or an archive.
    Local {
        path: PathBuf,
        tag: Option<String>,
    },
    Registry(String),
}

impl Source {
    /// `locate` says where a path that the user wrote is.
    ///
    /// A mistyped path must not be sent to a registry, so a bare name counts as a reference only if
    /// it has a tag, a digest or a port.
    pub fn parse(text: &str, locate: impl Fn(&Path) -> PathBuf) -> Result<Self, Error> {
        if let Some(reference) = text.strip_prefix("docker://") {
            return Ok(Self::Registry(reference.into()));
        }
        let transports = ["oci:", "oci-archive:", "docker-archive:"];
        let name = transports.iter().find_map(|it| text.strip_prefix(it)).unwrap_or(text);
        let tagged = name.match_indices(':').map(|(at, _)| (&name[..at], Some(&name[at + 1..])));
        let local = [(name, None)].into_iter().chain(tagged).find_map(|(path, tag)| {
            let path = locate(Path::new(path));
            let is_image = |file| path.join(file).exists();
            // A folder named like a repository, such as `nginx` beside `nginx:1.27`, is not the image.
            let found = path.is_file() || ["index.json", "manifest.json"].into_iter().any(is_image);
            (found || tag.is_none() && path.exists())
                .then(|| Self::Local { path, tag: tag.map(str::to_owned) })
        });
        let is_path = name != text || name.starts_with(['.', '/', '~']) || name.contains(".tar");
        match local {
            Some(local) => Ok(local),
            None if name.contains(':') && !is_path => Ok(Self::Registry(name.into())),
            None => Err(Error::NotFound),
        }
    }
}

/// Copies the linux/amd64 image to a new layout. skopeo does it, because it follows the user's logins,
/// credential helpers, mirrors, certificates and signature policy.
pub fn fetch(reference: &str, layout: &Path) -> Result<(), Error> {
    std::fs::create_dir(layout).map_err(Error::writing(layout))?;
    let mut skopeo = Command::new("skopeo");
    skopeo.args(["--override-os=linux", "--override-arch=amd64", "copy", "--quiet"]);
    if is_on_loopback(reference) {
        skopeo.arg("--src-tls-verify=false");
    }
    // skopeo would cut a longer path at its first colon.
    skopeo.args(["--remove-signatures", &format!("docker://{reference}"), &format!("oci:.:{TAG}")]);
    tool::run(skopeo.current_dir(layout), "skopeo", |_| {})?;
    Ok(())
}

/// Copies the image of a layout that cfx has written.
/// Returns the digest that its manifest has there.
pub fn push(layout: &Path, reference: &str) -> Result<String, Error> {
    copy_to_registry(layout, reference, &[])
}

pub(super) fn copy_to_registry(
    layout: &Path,
    reference: &str,
    options: &[&str],
) -> Result<String, Error> {
    let mut skopeo = Command::new("skopeo");
    skopeo
        .args(["copy", "--quiet", "--digestfile=/dev/stdout"])
        .args(options)
        .args(is_on_loopback(reference).then_some("--dest-tls-verify=false"));
    skopeo.args([format!("oci:.:{TAG}"), format!("docker://{reference}")]);
    let digest = tool::run(skopeo.current_dir(layout), "skopeo", |_| {}).map_err(Error::Push)?;
    Ok(String::from_utf8_lossy(&digest).trim().into())
}

/// Like Docker, cfx lets a registry on this machine do without TLS.
fn is_on_loopback(reference: &str) -> bool {
    let Some((registry, _)) = reference.split_once('/') else { return false };
    let host = registry.split_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse().is_ok_and(|address: Ipv4Addr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_what_cannot_be_a_path_is_a_reference() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("saved.tar"), "").unwrap();
        fs::create_dir(folder.path().join("nginx")).unwrap();
        let parse = |text| Source::parse(text, |path| folder.path().join(path)).ok();
        let path = folder.path().join("saved.tar");
        assert_eq!(parse("saved.tar"), Some(Source::Local { path: path.clone(), tag: None }));
        let tag = Some("app:v1".into());
        assert_eq!(parse("docker-archive:saved.tar:app:v1"), Some(Source::Local { path, tag }));
        assert_eq!(parse("nginx:1.27"), Some(Source::Registry("nginx:1.27".into())));
        assert_eq!(parse("docker://nginx"), Some(Source::Registry("nginx".into())));
        for mistyped in ["imge", "images/app", "./app:v1", "svaed.tar:v1", "oci:app:v1"] {
            assert_eq!(parse(mistyped), None, "{mistyped}");
        }
    }

    #[test]
    fn tls_is_optional_on_loopback_only() {
        assert!(["localhost/a", "127.0.0.1:5000/a:1"].into_iter().all(is_on_loopback));
        assert!(
            !["localhost:1", "localhost.example/a", "127.0.0.1.example/a"]
                .into_iter()
                .any(is_on_loopback)
        );
    }
}
