//! An empty cache, and a stand-in for the key server that has all that one report needs.

use cfx_attestation::collateral::{Cache, Error, Filled, KeyServer, Source, Supplied};
use cfx_attestation::verify::{Evidence, Policy};
use cfx_attestation::x509::Signed;
use tempfile::TempDir;

use crate::fixtures::{TURIN, World, day, days, expect};
use crate::stand_in::StandIn;

pub const TURIN_TARGETS: [&str; 3] = [
    "/vcek/v1/Turin/cert_chain",
    "/vcek/v1/Turin/c1c1c1c1c1c1c1c1?fmcSPL=1&blSPL=2&teeSPL=3&snpSPL=4&ucodeSPL=219",
    "/vcek/v1/Turin/crl",
];

pub struct Site {
    pub stand_in: StandIn,
    pub server: KeyServer,
    pub folder: TempDir,
    world: &'static World,
    pub supplied: Supplied,
}

impl Site {
    pub fn turin() -> Self {
        Self::new(&TURIN, TURIN_TARGETS)
    }

    pub fn new(world: &'static World, [chain, key, crl]: [&str; 3]) -> Self {
        let stand_in = StandIn::start();
        let root = world.root.authority().root();
        stand_in.serve(chain, world.signer.certificate().to_pem() + &root.to_pem());
        stand_in.serve(key, world.chip.certificate().der());
        stand_in.serve(crl, world.root.crl(&[], days(-1, 7)).unwrap().der());
        let (server, folder) = (KeyServer::new(&stand_in.url).unwrap(), TempDir::new().unwrap());
        let supplied = Supplied::new(world.evidence().report, vec![]);
        Self { stand_in, server, folder, world, supplied }
    }

    pub fn cache(&self) -> Cache {
        Cache::new(self.folder.path().join("cache"))
    }

    pub fn fill(&self, today: i64, refresh_crl: bool) -> Result<Vec<Filled>, Error> {
        let root = Some(self.world.root.authority());
        self.cache().fill(&self.supplied, root, &self.server, refresh_crl, day(today))
    }

    pub fn sources(&self, today: i64, refresh_crl: bool) -> Vec<Source> {
        self.fill(today, refresh_crl).unwrap().iter().map(|entry| entry.source).collect()
    }

    pub fn offline(&self) -> Result<Evidence, Error> {
        let again = Supplied::new(self.supplied.report.clone(), self.supplied.certificates.clone());
        again.complete(Some(&self.cache()), Some(self.world.root.authority()))
    }

    #[track_caller]
    pub fn expect(&self, failures: &[&str]) {
        let policy = Policy { require_crl: true, ..self.world.policy() };
        expect(failures, &self.offline().unwrap(), &policy);
    }
}
