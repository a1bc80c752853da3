-- Times are seconds since 1970 by the gate's clock.

CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT;

CREATE TABLE authority (
    only_row    INTEGER PRIMARY KEY CHECK (only_row = 1),
    private_key BLOB NOT NULL,
    names       TEXT NOT NULL,
    certificate TEXT NOT NULL
) STRICT;

-- The key that is not retired signs. The others only verify.
CREATE TABLE signing_keys (
    seed       BLOB PRIMARY KEY,
    retired_at INTEGER
) STRICT;

-- Seals what the gate hands out and later takes back: client ids, client secrets, forms.
CREATE TABLE sealing_key (
    only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
    key      BLOB NOT NULL
) STRICT;

-- `terms` is JSON. An invite with a parent is a link from `delegate`.
CREATE TABLE invites (
    code_hash  BLOB PRIMARY KEY,
    name       TEXT NOT NULL,
    kind       TEXT NOT NULL,
    parent     TEXT REFERENCES agents ON DELETE CASCADE,
    terms      TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT;

-- One row an enrolment. A token is good while it names the row's series; tokens are not stored.
-- A delegate's row has what it adds to its parent's limits.
CREATE TABLE agents (
    id               TEXT PRIMARY KEY,
    name             TEXT NOT NULL,
    role             TEXT NOT NULL,
    kind             TEXT NOT NULL,
    confined_to      TEXT NOT NULL,
    scope            TEXT,
    on_behalf_of     TEXT,
    parent           TEXT REFERENCES agents ON DELETE CASCADE,
    issuer           TEXT,
    subject          TEXT,
    counts_as_bearer INTEGER NOT NULL,
    public_key       TEXT,
    binding          TEXT,
    series           TEXT NOT NULL,
    previous_series  TEXT,
    previous_until   INTEGER,
    lifetime         INTEGER NOT NULL,
    token_lifetime   INTEGER,
    created_at       INTEGER NOT NULL,
    expires_at       INTEGER NOT NULL,
    revoked_at       INTEGER
) STRICT;
CREATE INDEX agents_by_name ON agents (name);
CREATE INDEX agents_by_parent ON agents (parent);
CREATE INDEX agents_by_subject ON agents (issuer, subject);

-- Subjects that were revoked, and would otherwise come back by themselves.
CREATE TABLE blocks (
    issuer  TEXT NOT NULL,
    subject TEXT NOT NULL,
    name    TEXT NOT NULL,
    since   INTEGER NOT NULL,
    PRIMARY KEY (issuer, subject)
) STRICT;

-- Outside issuers' JWTs that have been used, and the key or client that may use each again.
CREATE TABLE spent (
    digest BLOB PRIMARY KEY,
    holder TEXT,
    until  INTEGER NOT NULL
) STRICT;

-- The code of a sign-in, and once that is exchanged, its refresh token.
CREATE TABLE grants (
    agent        TEXT PRIMARY KEY REFERENCES agents ON DELETE CASCADE,
    terms        TEXT NOT NULL,
    needs_dpop   INTEGER NOT NULL,
    code_hash    BLOB NOT NULL UNIQUE,
    code_until   INTEGER NOT NULL,
    family_hash  BLOB UNIQUE,
    current_hash BLOB,
    salt         BLOB,
    rotated_at   INTEGER
) STRICT;

-- A tool's definition when first seen or last accepted, and the one that waits for the operator.
CREATE TABLE pins (
    seen_order INTEGER PRIMARY KEY,
    upstream   TEXT NOT NULL,
    tool       TEXT NOT NULL,
    definition TEXT NOT NULL,
    changed_to TEXT,
    UNIQUE (upstream, tool)
) STRICT;

-- For each family of debugger instances, the one that an agent last called.
CREATE TABLE instances_in_use (
    agent    TEXT NOT NULL REFERENCES agents ON DELETE CASCADE,
    family   TEXT NOT NULL,
    instance TEXT NOT NULL,
    PRIMARY KEY (agent, family)
) STRICT;

-- The operator's acts, as JSON, until the gate has copied them to the audit log.
CREATE TABLE acts (
    id  INTEGER PRIMARY KEY AUTOINCREMENT,
    act TEXT NOT NULL
) STRICT;
