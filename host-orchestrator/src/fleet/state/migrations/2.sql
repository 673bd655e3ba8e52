-- The keyed hash of the values of a guest's files, if it is known.
ALTER TABLE guests ADD values_hash TEXT;
ALTER TABLE steps ADD earlier_values_hash TEXT;

-- When a workload moves, its `path` changes here and in every other table. Its id names its folder of releases.
CREATE TABLE workloads (
    id TEXT PRIMARY KEY,
    path BLOB NOT NULL UNIQUE
) STRICT;

CREATE TABLE history (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    -- In seconds since 1970.
    at INTEGER NOT NULL,
    who TEXT NOT NULL,
    what TEXT NOT NULL
) STRICT;
