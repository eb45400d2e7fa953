//! Tailrace from outside: the real binary against real servers. `e2e/tools/install` gets them.

mod cases;
mod cli;
mod cluster;
mod conformance;
mod connections;
mod corners;
mod crashes;
mod failover;
mod formats;
mod housekeeping;
mod iam;
mod keys;
mod limits;
mod loading;
mod messages;
mod packaging;
mod random;
mod rig;
mod schema_changes;
mod shaping;
mod slots;
mod source_faults;
mod tables;
mod types;
mod verify;
mod zones;
