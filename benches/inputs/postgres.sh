#!/bin/sh
# Makes a cluster, and a query like pgbench's select-only script, whose own tables only a running server can fill.
# The benchmark fills in PORT.
set -e
programs=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort --version-sort | tail -n 1)
ln -sf "$programs/postgres" .
[ -e password ] || (umask 077 && openssl rand -hex 16 >password)
"$programs/initdb" -D PORT.data -U bench -A scram-sha-256 --pwfile password --no-sync --no-locale -E UTF8
./postgres --single -F -D PORT.data --exit_on_error=on postgres <<'SQL'
CREATE TABLE accounts (id int PRIMARY KEY, branch int, balance int, filler char(84))
INSERT INTO accounts SELECT n, 1, n % 1000, '' FROM generate_series(1, 100000) AS n
VACUUM FREEZE ANALYZE
SQL
cat >select.sql <<'SQL'
\set id random(1, 100000)
SELECT balance FROM accounts WHERE id = :id;
SQL
