//! Captures a script's output: masks its secrets, logs it line by line, and keeps the end of it.

use crate::model::Secret;

/// How much of the end of the output is kept.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
const MAX_LINE_BYTES: usize = 64 << 10;
/// Shorter values are not masked, because one such as a port number would hide much unrelated output.
const MIN_SECRET_BYTES: usize = 6;

pub struct ScriptOutput<'a> {
    step: &'a str,
    /// The lines of all secrets, longest first, so that a secret that contains another is masked whole.
    secrets: Vec<&'a str>,
    line: Vec<u8>,
    text: String,
}

impl<'a> ScriptOutput<'a> {
    pub fn new(step: &'a str, secrets: &'a [Secret]) -> Self {
        let lines = secrets.iter().flat_map(|secret| secret.expose().lines());
        let mut secrets: Vec<_> = lines.filter(|line| line.len() >= MIN_SECRET_BYTES).collect();
        secrets.sort_by_key(|line| std::cmp::Reverse(line.len()));
        Self { step, secrets, line: Vec::new(), text: String::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece);
            if piece.ends_with(b"\n") || self.line.len() >= MAX_LINE_BYTES {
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
        self.drop_oldest();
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
        if self.text.len() > 2 * MAX_OUTPUT_BYTES {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        self.text.drain(..self.text.ceil_char_boundary(self.text.len().saturating_sub(MAX_OUTPUT_BYTES)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_a_secret_that_arrives_in_two_pieces() {
        let secrets = [Secret::new("hunter2"), Secret::new("hunter2-long"), Secret::new("5432")];
        let mut output = ScriptOutput::new("step", &secrets);
        output.push(b"port 5432, password hun");
        output.push(b"ter2-long\nlast hunter2");
        assert_eq!(output.into_text(), "port 5432, password <secret>\nlast <secret>");
    }
}
