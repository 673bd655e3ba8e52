//! An HTTPS client that says which TLS version it speaks and how it resumes.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use openssl::ssl::{
    Ssl, SslContext, SslMethod, SslOptions, SslSession, SslStream, SslVerifyMode, SslVersion,
};

use crate::site::Site;

pub const VERSIONS: [SslVersion; 2] = [SslVersion::TLS1_3, SslVersion::TLS1_2];

pub struct Client {
    context: SslContext,
    port: u16,
}

/// Only the client that it came from can resume it.
pub struct Session<'a> {
    client: &'a Client,
    session: SslSession,
}

pub struct Connection<'a> {
    client: &'a Client,
    stream: BufReader<SslStream<TcpStream>>,
}

impl Client {
    pub fn new(site: &Site, version: SslVersion) -> Self {
        Self::with(site, version, SslOptions::empty(), "DEFAULT")
    }

    /// `cipher` is an OpenSSL name: one of TLS 1.3 if it starts with `TLS_`.
    pub fn with(site: &Site, version: SslVersion, options: SslOptions, cipher: &str) -> Self {
        let mut context = SslContext::builder(SslMethod::tls_client()).unwrap();
        context.set_ca_file(site.sandbox.path("staging/tls.crt")).unwrap();
        context.set_verify(SslVerifyMode::PEER);
        context.set_min_proto_version(Some(version)).unwrap();
        context.set_max_proto_version(Some(version)).unwrap();
        context.set_options(options);
        match cipher.starts_with("TLS_") {
            true => context.set_ciphersuites(cipher).unwrap(),
            false => context.set_cipher_list(cipher).unwrap(),
        }
        Self { context: context.build(), port: site.port }
    }

    pub fn connect(&self) -> Connection<'_> {
        self.handshake(Ssl::new(&self.context).unwrap())
    }

    fn handshake(&self, ssl: Ssl) -> Connection<'_> {
        Connection { client: self, stream: BufReader::new(ssl.connect(dial(self.port)).unwrap()) }
    }
}

impl<'a> Session<'a> {
    pub fn resume(&self) -> Connection<'a> {
        let mut ssl = Ssl::new(&self.client.context).unwrap();
        // SAFETY: the session came from this context.
        unsafe { ssl.set_session(&self.session) }.unwrap();
        self.client.handshake(ssl)
    }
}

impl<'a> Connection<'a> {
    pub fn was_resumed(&self) -> bool {
        self.stream.get_ref().ssl().session_reused()
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.stream.get_mut().write_all(bytes).unwrap();
    }

    /// Empty if the server closes the connection instead.
    pub fn first_line(mut self) -> Vec<u8> {
        let mut line = Vec::new();
        let _ = self.stream.read_until(b'\n', &mut line);
        line
    }

    pub fn receive(&mut self) -> Message {
        Message::read(&mut self.stream).expect("the server closed the connection")
    }

    /// `headers` are whole lines.
    pub fn get(&mut self, path: &str, headers: &str) -> Message {
        self.send(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n").as_bytes());
        self.receive()
    }

    /// OpenSSL resumes only a session that was closed in order.
    pub fn close(mut self) -> Session<'a> {
        self.stream.get_mut().shutdown().unwrap();
        let session = self.stream.get_ref().ssl().session().unwrap().to_owned();
        Session { client: self.client, session }
    }
}

pub fn dial(port: u16) -> TcpStream {
    let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    socket
}

/// A request or a response that states its length.
pub struct Message {
    pub head: String,
    pub body: Vec<u8>,
}

impl Message {
    pub fn read(stream: &mut impl BufRead) -> Option<Self> {
        let mut message = Self { head: String::new(), body: Vec::new() };
        while !message.head.ends_with("\r\n\r\n") {
            stream.read_line(&mut message.head).ok().filter(|length| *length > 0)?;
        }
        let length = message.header("content-length").map_or(0, |it| it.parse().unwrap());
        message.body = vec![0; length];
        stream.read_exact(&mut message.body).unwrap();
        Some(message)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|header| header.0.eq_ignore_ascii_case(name)).map(|header| header.1)
    }

    pub fn status(&self) -> u16 {
        self.head.split(' ').nth(1).unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn assert_is(&self, status: u16, body: &[u8]) {
        assert_eq!(self.status(), status, "{}", self.head);
        assert!(self.body == body, "a wrong body after {}", self.head);
    }
}
