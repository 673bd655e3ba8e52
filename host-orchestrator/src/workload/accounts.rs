//! Looks up a `USER[:GROUP]` in an image's account files, as container engines do.

use cfx_formats::agent::User;

use super::Error;

/// Returns the user, and the home folder. A number needs no entry.
pub fn look_up(wanted: &str, passwd: &str, group: &str) -> Result<(User, String), Error> {
    let (user, primary) = wanted.split_once(':').unwrap_or((wanted, ""));
    let user = if user.is_empty() { "0" } else { user };
    let entry = find(passwd, user);
    let field = |index: usize| entry.as_ref().and_then(|fields| fields.get(index).copied());
    let uid = number("user", user, field(2))?;
    let home = field(5).filter(|home| !home.is_empty()).unwrap_or("/").to_owned();
    if !primary.is_empty() {
        let gid = number("group", primary, find(group, primary).map(|fields| fields[2]))?;
        return Ok((User { uid, gid, groups: vec![gid] }, home));
    }
    let gid = field(3).and_then(|gid| gid.parse().ok()).unwrap_or(0);
    let is_member = |fields: &Vec<&str>| fields[3].split(',').any(|name| Some(name) == field(0));
    let others = entries(group).filter(is_member).filter_map(|fields| fields[2].parse().ok());
    Ok((User { uid, gid, groups: [gid].into_iter().chain(others).collect() }, home))
}

/// Each has at least four fields, of which the first is the name and the third the number.
fn entries(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() >= 4)
}

fn find<'a>(file: &'a str, name: &str) -> Option<Vec<&'a str>> {
    entries(file).find(|fields| fields[0] == name || fields[2] == name)
}

fn number(kind: &'static str, name: &str, found: Option<&str>) -> Result<u32, Error> {
    found.unwrap_or(name).parse().map_err(|_| Error::NoSuchAccount { kind, name: name.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_numbers_are_looked_up() {
        let passwd = "root:x:0:0::/root:/bin/sh\nbroken\napp:x:10:20::/srv:/bin/false\n";
        let group = "app:x:20:\nkeys:x:30:other,app\n";
        let found = |wanted| {
            let (user, home) = look_up(wanted, passwd, group).ok()?;
            Some((user.uid, user.gid, user.groups, home))
        };
        assert_eq!(found(""), Some((0, 0, vec![0], "/root".into())));
        assert_eq!(found("app"), Some((10, 20, vec![20, 30], "/srv".into())));
        assert_eq!(found("10"), found("app"));
        assert_eq!(found("app:keys"), Some((10, 30, vec![30], "/srv".into())));
        assert_eq!(found("65532:7"), Some((65532, 7, vec![7], "/".into())));
        assert_eq!((found("nobody"), found("app:nogroup")), (None, None));
    }
}
