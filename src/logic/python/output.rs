//! What a script prints: logged line by line, without its secrets, and kept up to a limit.

use crate::model::Secret;

/// The end is what is kept.
const KEPT_BYTES: usize = 1 << 20;
const LONGEST_LINE: usize = 64 << 10;
/// A shorter value, such as a port, would blank half of the output.
const SHORTEST_SECRET: usize = 6;

pub struct Output<'a> {
    step: &'a str,
    /// Their lines, longest first.
    secrets: Vec<&'a str>,
    line: Vec<u8>,
    text: String,
}

impl<'a> Output<'a> {
    pub fn new(step: &'a str, secrets: &'a [Secret]) -> Self {
        let lines = secrets.iter().flat_map(|secret| secret.expose().lines());
        let mut secrets: Vec<_> = lines.filter(|line| line.len() >= SHORTEST_SECRET).collect();
        secrets.sort_by_key(|line| std::cmp::Reverse(line.len()));
        Self { step, secrets, line: Vec::new(), text: String::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece);
            if piece.ends_with(b"\n") || self.line.len() >= LONGEST_LINE {
                self.end_line();
            }
        }
    }

    pub fn last_line(&mut self) -> String {
        self.end_line();
        self.text.trim_end().lines().next_back().unwrap_or_default().chars().take(500).collect()
    }

    pub fn into_text(mut self) -> String {
        self.end_line();
        self.cut();
        self.text
    }

    fn end_line(&mut self) {
        if self.line.is_empty() {
            return;
        }
        let line = String::from_utf8_lossy(&std::mem::take(&mut self.line)).into_owned();
        let line = self.secrets.iter().fold(line, |line, secret| line.replace(secret, "<secret>"));
        tracing::info!("{}| {}", self.step, line.trim_end());
        self.text += &line;
        if self.text.len() > 2 * KEPT_BYTES {
            self.cut();
        }
    }

    fn cut(&mut self) {
        self.text.drain(..self.text.ceil_char_boundary(self.text.len().saturating_sub(KEPT_BYTES)));
    }
}
