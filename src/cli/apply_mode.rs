//! How a command applies its change: it waits for the effect, returns at once, or only prints a manifest.

use regex::Regex;
use serde_json::{Value, json};

use super::{Outcome, print};
use crate::{
    api::{API_VERSION, Kind, without_nulls},
    model::Error,
};

#[derive(clap::Args)]
pub struct ApplyMode {
    /// Print the manifest for this change instead of applying it
    #[arg(long, num_args = 0..=1, require_equals = true, value_parser = ["client"], default_missing_value = "client",
          hide_possible_values = true, value_name = "client")]
    dry_run: Option<String>,
    /// The format of the manifest that --dry-run prints
    #[arg(short, long, requires = "dry_run")]
    output: Option<ManifestFormat>,
    /// Return as soon as the change is saved. With -f, this applies only to commands that edit the spec
    #[arg(long)]
    pub no_wait: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ManifestFormat {
    Yaml,
    Json,
}

impl ApplyMode {
    pub fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }

    /// Prints the manifest of a dry run, with any password in the source's URL masked.
    pub fn print_manifest(&self, kind: Kind, name: &str, namespace: Option<&str>, mut spec: Value) -> Outcome {
        if let Some(Value::String(url)) = spec.pointer_mut("/source/postgres/url") {
            let masked = without_password(url);
            if masked != *url {
                tracing::warn!(
                    "The password in the url is masked in this output. Move it to a Secret, and use urlFrom or \
                     passwordFrom."
                );
                *url = masked;
            }
        }
        let metadata = json!({"name": name, "namespace": namespace});
        let object =
            without_nulls(&json!({"apiVersion": API_VERSION, "kind": kind.name(), "metadata": metadata, "spec": spec}));
        match self.output {
            Some(ManifestFormat::Json) => print(format_args!("{object:#}")),
            _ => print(serde_saphyr::to_string(&object).map_err(Error::internal)?.trim_end()),
        };
        Ok(())
    }
}

fn without_password(url: &str) -> String {
    let patterns = if url.trim_start().starts_with("postgres") {
        [r"(://[^:/?]*:)[^?]*(@)", r"(password=)[^&]*()"].as_slice()
    } else {
        [r"(password *= *)(?:'(?:[^'\\]|\\.)*'|(?:\\.|[^ ])*)()"].as_slice()
    };
    let mask = |text: String, pattern: Regex| pattern.replace_all(&text, "${1}***${2}").into_owned();
    patterns.iter().flat_map(|pattern| Regex::new(pattern)).fold(url.to_owned(), mask)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_form_of_password_is_printed() {
        for (url, shown) in [
            ("postgres://me:p@ss@db:5432/shop", "postgres://me:***@db:5432/shop"),
            ("postgres://me@db:5432/shop", "postgres://me@db:5432/shop"),
            ("postgres://db/shop?password=pass&user=me", "postgres://db/shop?password=***&user=me"),
            (r"host=db password = 'a \' b' user=me", "host=db password = *** user=me"),
            (r"host=db password=*a\ b user=me", "host=db password=*** user=me"),
        ] {
            assert_eq!(without_password(url), shown);
        }
    }
}
