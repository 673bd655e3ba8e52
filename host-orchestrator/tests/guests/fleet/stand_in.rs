//! A pod without a guest: it speaks the agent's protocol, signs reports with the simulated chip, and runs nothing.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::{fs, thread};

use cfx_channel::keys::{PrivateKey, PublicKey};
use cfx_channel::tunnel::Tunnel;
use cfx_channel::{binding, tls};
use cfx_formats::document::Document;
use cfx_formats::enrollment::Health;
use cfx_formats::frames::{self, FrameError};
use cfx_formats::kernel::RegisterProtection;
use cfx_formats::pods::{Announcement, ClaimedDisk, serial};
use cfx_formats::production::report_layout::*;
use cfx_formats::production::{Answer, Command, Condition, Held, Quote, SimulatedChip};
use openssl::ecdsa::EcdsaSig;
use openssl::pkey::PKey;
use serde_json::Value;

struct Agent {
    key: PrivateKey,
    chip: SimulatedChip,
    running: Option<Held>,
    files: Sender<Vec<u8>>,
}

/// The `pod.json` of an exported folder.
pub fn description(out: &Path) -> Value {
    serde_json::from_slice(&fs::read(out.join("guest/pod.json")).unwrap()).unwrap()
}

/// Announces itself once, with blank disks. Returns the files that it is sent.
pub fn run(description: &Value, name: &str, serve: &str) -> Receiver<Vec<u8>> {
    run_with(description, name, serve, true)
}

pub fn run_with(description: &Value, name: &str, serve: &str, blank: bool) -> Receiver<Vec<u8>> {
    let volumes: Vec<(PathBuf, u32)> =
        serde_json::from_value(description["launch"]["shape"]["volumes"].clone()).unwrap();
    let disk =
        |(path, size_mib): (PathBuf, _)| ClaimedDisk { serial: serial(&path), size_mib, blank };
    let disks = volumes.into_iter().map(disk).collect();
    let bytes = |key: &str| hex::decode(description["launch"][key].as_str().unwrap()).unwrap();
    let mut chip: SimulatedChip =
        serde_json::from_value(description["simulator"]["chip"].clone()).unwrap();
    let operator = PublicKey(bytes("operator").try_into().unwrap());
    chip.report[MEASUREMENT].copy_from_slice(&bytes("measurement"));
    chip.report[HOST_DATA].copy_from_slice(&binding::host_data(operator, name));
    let (listener, (files, heard)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let (port, workload) =
        (listener.local_addr().unwrap().port(), description["workload"].as_str().unwrap().into());
    let mut agent = Agent { key: PrivateKey::generate().unwrap(), chip, running: None, files };
    thread::spawn(move || {
        listener.incoming().for_each(|client| drop(agent.serve(&client.unwrap())))
    });

    let (announcement, mut serve) = (
        Announcement { name: name.into(), workload, port, boot: 1, disks, leaving: false },
        TcpStream::connect(serve).unwrap(),
    );
    serve.write_all(&announcement.to_json_line().unwrap()).unwrap();
    serve.read_to_end(&mut Vec::new()).unwrap();
    heard
}

impl Agent {
    fn serve(&mut self, client: &TcpStream) -> Result<(), FrameError> {
        client.set_nodelay(true)?;
        let mut tunnel = Tunnel::over(client);
        tunnel.accept()?;
        let (mut stream, _) = tls::accept(&self.key, tunnel)?;
        loop {
            let mut received = frames::receive(&mut stream)?;
            let answer = self.answer(received.message()?, &mut received.attachment);
            io::copy(&mut received.attachment, &mut io::sink())?;
            frames::send(&mut stream, 0, &answer, |_| Ok(()))?;
            stream.flush()?;
        }
    }

    fn answer(&mut self, command: Command, attachment: &mut impl Read) -> Answer {
        match command {
            Command::Attest { nonce, .. } => return Answer::Quote(self.quote(&nonce)),
            Command::FetchDrift => return Answer::Drift(None),
            Command::Describe => {
                return Answer::Condition(Condition {
                    serial: 0,
                    health: if self.running.is_some() {
                        Health::Healthy
                    } else {
                        Health::Unhealthy
                    },
                    detail: None,
                    restarts: 0,
                    last_failure: None,
                    registers: RegisterProtection::Active,
                    running: self.running.clone(),
                    fallback: None,
                    base: None,
                });
            }
            Command::Stage { manifest, values, .. } => {
                self.running = Some(Held { release: manifest.id(), values })
            }
            Command::LoadFile(_) => {
                let mut contents = Vec::new();
                attachment.read_to_end(&mut contents).unwrap();
                let _ = self.files.send(contents);
            }
            _ => {}
        }
        Answer::Done
    }

    fn quote(&self, nonce: &[u8; 32]) -> Quote {
        let release = self.running.as_ref().map(|held| held.release.clone());
        let mut report = self.chip.report[..SIGNED_BYTES].to_vec();
        report[REPORT_DATA].copy_from_slice(&binding::report_data(
            nonce,
            self.key.public(),
            release.as_deref(),
        ));
        let key = PKey::private_key_from_pkcs8(&self.chip.key).unwrap().ec_key().unwrap();
        let signature = EcdsaSig::sign(&openssl::sha::sha384(&report), &key).unwrap();
        for scalar in [signature.r(), signature.s()] {
            report.extend(scalar.to_vec_padded(SCALAR_BYTES as i32).unwrap().iter().rev());
        }
        report.resize(REPORT_BYTES, 0);
        Quote { report, certificate_table: self.chip.certificate_table.clone(), release }
    }
}
