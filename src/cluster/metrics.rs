//! Prometheus' text format. Label values are object names or fixed words, so none needs escaping.

use std::fmt::Display;

#[derive(Default)]
pub struct Metrics {
    text: String,
    family: &'static str,
}

impl Metrics {
    /// Begins a family. One whose name ends in `_total` is a counter.
    pub fn family(&mut self, name: &'static str, help: &str) -> &mut Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.text += &format!("# HELP tailrace_{name} {help}\n# TYPE tailrace_{name} {kind}\n");
        self.family = name;
        self
    }

    pub fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) -> &mut Self {
        let labels: Vec<_> = labels.iter().map(|(name, value)| format!("{name}=\"{value}\"")).collect();
        self.text += &format!("tailrace_{}{{{}}} {value}\n", self.family, labels.join(","));
        self
    }

    pub fn into_text(self) -> String {
        self.text
    }
}
