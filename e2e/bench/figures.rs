//! Collects the measurements of each round, and reports their medians.

use std::collections::BTreeMap;

use serde_json::Value;

#[derive(Default)]
pub struct Figures {
    shape: String,
    rounds: BTreeMap<String, Vec<f64>>,
}

impl Figures {
    pub fn begin(&mut self, shape: &str) {
        println!("{shape}");
        self.shape = shape.into();
    }

    pub fn record(&mut self, name: &str, value: f64) {
        println!("  {name:56} {value:12.2}");
        self.rounds.entry(format!("{}: {name}", self.shape)).or_default().push(value);
    }

    pub fn medians(self) -> Value {
        let median = |(name, mut values): (String, Vec<f64>)| {
            values.sort_by(f64::total_cmp);
            let middle = (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0;
            (name, (middle * 100.0).round() / 100.0)
        };
        self.rounds.into_iter().map(median).collect()
    }
}
