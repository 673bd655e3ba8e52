//! `[[secrets.env]]` in production.

use std::process::Command;

use super::service::{SERVER, Service};
use crate::image_builder::succeed;

#[test]
fn a_secret_variable_reaches_the_workload_and_nothing_that_is_stored() {
    let service = Service::new();
    service.0.write("password", "s3cret of production\r\n");
    service.configure(
        "secrets.env = [{ name = 'PASSWORD', staging = 'staging.key', production = 'password' }]",
    );
    service.release("1", SERVER);
    service.run(&["enroll", "vm", "a"]);
    assert_eq!(service.ask("a", r#"printf '[%s]' "$PASSWORD""#), "[s3cret of production]");
    let mut search = Command::new("grep");
    search.args(["-rlD", "skip", "s3cret", "."]).current_dir(&service.0.folder);
    assert_eq!(succeed(&mut search), b"./password\n");
}
