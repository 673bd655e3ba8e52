//! The database's tables, and how an older database gets them.

use std::path::Path;

use rusqlite::{Connection, TransactionBehavior};

use crate::fleet::Error;

/// A database's version is the number of these that it has had. None may ever change.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
];

pub fn open(path: &Path) -> Result<Connection, Error> {
    let mut database = Connection::open(path)?;
    database.busy_handler(Some(super::batches::wait_for_commit))?;
    database.pragma_update(None, "foreign_keys", true)?;
    migrate(&mut database, MIGRATIONS)?;
    Ok(database)
}

fn migrate(database: &mut Connection, migrations: &[&str]) -> Result<(), Error> {
    let version =
        |it: &Connection| it.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
    // A current database is not written, so it can be read when the disk is full.
    if version(database)? as usize == migrations.len() {
        return Ok(());
    }
    let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let (found, supported) = (version(&transaction)? as usize, migrations.len());
    let missing = migrations.get(found..).ok_or(Error::NewerDatabase { found, supported })?;
    missing.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
    transaction.pragma_update(None, "user_version", supported as u32)?;
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn migrations_keep_the_data_and_apply_wholly_or_not_at_all() {
        let first = "CREATE TABLE t (a); INSERT INTO t VALUES (1)";
        let second = "ALTER TABLE t ADD b DEFAULT 2";
        let mut database = Connection::open_in_memory().unwrap();
        migrate(&mut database, &[first]).unwrap();
        assert!(migrate(&mut database, &[first, second, "nonsense"]).is_err());
        migrate(&mut database, &[first, second]).unwrap();
        assert_eq!(database.query_row("SELECT a + b FROM t", [], |row| row.get(0)), Ok(3));
        let older = migrate(&mut database, &[first]);
        assert!(matches!(older, Err(Error::NewerDatabase { found: 2, supported: 1 })));
    }
}
