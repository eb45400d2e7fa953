//! What makes a River safe beside a production database, with default settings.

mod bounded_state;
mod differences;
mod history;
mod isolation;
mod mixed;
mod source;
mod status;
mod target_schema;

use crate::{
    conformance::Trial,
    lakes::lake::{Format, Lake},
    rig::River,
};

/// The three engines that merge rows in this repository. The warehouses' has the conformance suite.
#[derive(Clone, Copy, Debug)]
enum Engine {
    Postgres,
    Iceberg,
    Delta,
}

impl Engine {
    const ALL: [Self; 3] = [Self::Postgres, Self::Iceberg, Self::Delta];

    fn trial(self, setup: &str) -> Trial {
        let attach = |river: &mut River| -> Box<dyn crate::conformance::Subject> {
            match self {
                Self::Postgres => Box::new(river.target.clone()),
                Self::Iceberg => Box::new(Lake::on_disk(river, Format::Iceberg)),
                Self::Delta => Box::new(Lake::on_disk(river, Format::Delta)),
            }
        };
        Trial::new(&attach, setup)
    }
}
