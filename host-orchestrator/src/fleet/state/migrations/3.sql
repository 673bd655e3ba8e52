-- What `serve` gives to the pods of a workload that has been exported.
CREATE TABLE offers (
    workload BLOB PRIMARY KEY,
    revision INTEGER NOT NULL REFERENCES revisions,
    launch TEXT NOT NULL,
    simulated INTEGER NOT NULL
) STRICT;
