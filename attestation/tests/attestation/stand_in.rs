//! A key server on loopback, which answers as it is told and records what it was asked.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;

pub struct StandIn {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    resources: HashMap<String, Vec<u8>>,
    scripted: VecDeque<Vec<u8>>,
    requests: Vec<String>,
}

impl StandIn {
    /// It serves until the tests end, so that its port never passes to anything else.
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let target = head.first().and_then(|line| line.split(' ').nth(1));
                let answer = shared.lock().unwrap().answer(target.unwrap_or_default());
                // A client may hang up on an answer that is too long.
                let _ = stream.write_all(&answer);
            }
        });
        Self { url, state }
    }

    pub fn serve(&self, target: &str, body: impl AsRef<[u8]>) {
        self.state.lock().unwrap().resources.insert(target.into(), body.as_ref().into());
    }

    /// Answers one request with these bytes, whatever it asks for.
    pub fn script(&self, answer: impl AsRef<[u8]>) {
        self.state.lock().unwrap().scripted.push_back(answer.as_ref().into());
    }

    /// The targets asked for since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

impl State {
    fn answer(&mut self, target: &str) -> Vec<u8> {
        self.requests.push(target.into());
        self.scripted.pop_front().unwrap_or_else(|| match self.resources.get(target) {
            Some(body) => response("200 OK", body),
            None => response("404 Not Found", b""),
        })
    }
}

/// `status` may be followed by lines of headers.
pub fn response(status: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    [head.as_bytes(), body].concat()
}
