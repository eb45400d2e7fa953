//! What makes a River safe to run against a production database, with default settings.

mod bounded_state;
mod history;
mod isolation;
mod randomized;
mod silent_differences;
mod source;
mod status;
mod target_schema;

use crate::{
    conformance::targets::Pipeline,
    lakes::lake::{Format, Lake},
    rig::River,
};

/// The three engines that merge rows in this repository. The conformance suite covers the warehouses.
#[derive(Clone, Copy, Debug)]
enum Engine {
    Postgres,
    Iceberg,
    Delta,
}

impl Engine {
    const ALL: [Self; 3] = [Self::Postgres, Self::Iceberg, Self::Delta];

    fn pipeline(self, setup: &str) -> Pipeline {
        let attach = |river: &mut River| -> Box<dyn crate::conformance::targets::TestTarget> {
            match self {
                Self::Postgres => Box::new(river.target.clone()),
                Self::Iceberg => Box::new(Lake::on_disk(river, Format::Iceberg)),
                Self::Delta => Box::new(Lake::on_disk(river, Format::Delta)),
            }
        };
        Pipeline::new(&attach, setup)
    }
}
