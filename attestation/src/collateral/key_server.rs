//! A client for AMD's key distribution service, or a mirror of it.
//!
//! Nothing that it returns is trusted, so a mirror may speak plain HTTP.

use std::io::{self, Read};
use std::net::IpAddr;
use std::thread;
use std::time::{Duration, SystemTime};

use ureq::http::{Response, StatusCode, Uri, header};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Body, Proxy};

use crate::encoding::MOST_BYTES;

pub const AMD_KEY_SERVER: &str = "https://kdsintf.amd.com";

/// For a server that limits its rate and does not say for how long.
const USUAL_WAIT: Duration = Duration::from_secs(10);
/// Every wait uses up some patience, so the attempts are bounded too.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a key server's address, such as {AMD_KEY_SERVER}")]
    Address(String),
    #[error("cannot fetch {url}: {cause}")]
    Transport { url: String, cause: ureq::Error },
    #[error("cannot fetch {url}: the server answers {status}")]
    Status { url: String, status: StatusCode },
    #[error("cannot fetch {url}: the answer is larger than {} MiB", MOST_BYTES >> 20)]
    TooLarge { url: String },
    #[error("cannot fetch {url}: the server is busy, and asks to try again in {seconds} s")]
    Busy { url: String, seconds: u64 },
    #[error("stopped waiting for the key server: {0}")]
    Stopped(io::Error),
}

pub struct KeyServer {
    base: String,
    agent: Agent,
    /// The limit for one request, from connecting to its last byte.
    pub timeout: Duration,
    /// The most to wait, in all, for one resource while the server limits its rate.
    pub patience: Duration,
    /// Does the waiting. An error from it ends the fetch.
    pub pause: Box<dyn Fn(Duration) -> io::Result<()> + Send + Sync>,
}

impl KeyServer {
    pub fn new(base: &str) -> Result<Self, Error> {
        let is_usable = |uri: &Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.host().is_some_and(|host| !host.is_empty())
                && !base.contains(['?', '#'])
        };
        let uri = base.parse().ok().filter(is_usable).ok_or_else(|| Error::Address(base.into()))?;
        let tls = TlsConfig::builder().provider(TlsProvider::NativeTls);
        let config = Agent::config_builder()
            .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build())
            .proxy(Proxy::try_from_env().filter(|_| !is_loopback(&uri)))
            .http_status_as_error(false)
            // Requests go to the server that the operator named, and nowhere else.
            .max_redirects(0)
            // A connection would not outlive the waits between requests.
            .max_idle_connections(0)
            .user_agent(concat!("cfx/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            base: base.trim_end_matches('/').into(),
            agent: config.build().into(),
            timeout: Duration::from_secs(30),
            patience: Duration::from_secs(60),
            pause: Box::new(|wait| {
                thread::sleep(wait);
                Ok(())
            }),
        })
    }

    pub(super) fn url(&self, resource: &str) -> String {
        format!("{}/{resource}", self.base)
    }

    pub(super) fn get(&self, resource: &str) -> Result<Vec<u8>, Error> {
        let (url, mut patience) = (self.url(resource), self.patience);
        let failed = |cause| Error::Transport { url: url.clone(), cause };
        loop {
            let request = self.agent.get(&url).config().timeout_global(Some(self.timeout)).build();
            let response = request.call().map_err(failed)?;
            match response.status() {
                StatusCode::OK => {
                    let mut body = response.into_body().into_reader().take(MOST_BYTES + 1);
                    let mut bytes = Vec::new();
                    body.read_to_end(&mut bytes).map_err(|cause| failed(cause.into()))?;
                    return if body.limit() == 0 {
                        Err(Error::TooLarge { url })
                    } else {
                        Ok(bytes)
                    };
                }
                StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                    let wait = retry_after(&response).unwrap_or(USUAL_WAIT).max(SHORTEST_WAIT);
                    // Asking again sooner than told would only prolong the limit.
                    let Some(left) = patience.checked_sub(wait) else {
                        return Err(Error::Busy { url, seconds: wait.as_secs() });
                    };
                    patience = left;
                    drop(response);
                    (self.pause)(wait).map_err(Error::Stopped)?;
                }
                status => return Err(Error::Status { url, status }),
            }
        }
    }
}

/// The header holds seconds or a date.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let value = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    value.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = httpdate::parse_http_date(value).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

/// A proxy's loopback is not ours.
fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
