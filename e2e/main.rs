//! Tailrace from outside: the real binary against real servers. `e2e/tools/install` gets them.

mod cases;
mod cli;
mod cluster;
mod packaging;
mod rig;
