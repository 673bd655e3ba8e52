-- `workload` is always the path of a workload.toml. Columns of type TEXT hold JSON, except names and ids.

CREATE TABLE revisions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    workload BLOB NOT NULL,
    release TEXT NOT NULL,
    manifest TEXT NOT NULL,
    -- The workload.toml as it was.
    settings BLOB NOT NULL,
    UNIQUE (workload, release, settings)
) STRICT;

CREATE TABLE guests (
    name TEXT PRIMARY KEY,
    workload BLOB NOT NULL,
    revision INTEGER REFERENCES revisions,
    handle TEXT NOT NULL,
    launch TEXT NOT NULL,
    observed TEXT NOT NULL
) STRICT;
CREATE INDEX guests_by_workload ON guests (workload, name);

CREATE TABLE rollouts (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    workload BLOB NOT NULL,
    target INTEGER NOT NULL REFERENCES revisions,
    -- What most of its guests ran before.
    replaced INTEGER REFERENCES revisions,
    is_rollback INTEGER NOT NULL,
    phase TEXT NOT NULL,
    failure TEXT
) STRICT;

CREATE TABLE steps (
    rollout INTEGER NOT NULL REFERENCES rollouts ON DELETE CASCADE,
    guest TEXT NOT NULL REFERENCES guests ON DELETE CASCADE,
    earlier INTEGER REFERENCES revisions,
    canary INTEGER NOT NULL,
    state TEXT NOT NULL,
    PRIMARY KEY (rollout, guest)
) STRICT;

CREATE TABLE drift (
    workload BLOB NOT NULL,
    module BLOB NOT NULL,
    sha256 TEXT NOT NULL,
    address INTEGER NOT NULL,
    PRIMARY KEY (workload, module, sha256, address)
) STRICT;
