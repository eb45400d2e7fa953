use super::{Failure, ManifestOptions, Outcome, print};
use crate::worker::{self, Verdict, Verified};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    manifests: ManifestOptions,
    /// Read the rows that differ again, and compare once more
    #[arg(long)]
    repair: bool,
}

pub async fn verify(options: Options) -> Outcome {
    let mut unequal = 0;
    for local in options.manifests.workspace().rivers()? {
        if local.status().is_none() {
            let cause = format!("River {} has not run with this state folder", local.name());
            return Err(Failure::Failed(format!("{cause}. Run it first, or give its folder with --state-dir.")));
        }
        let verdicts =
            worker::verify(local.plan()?, local.control_socket(), options.repair).await.map_err(Failure::Failed)?;
        print(format_args!("River {}", local.name()));
        for Verdict { table, outcome } in verdicts {
            unequal += usize::from(matches!(outcome, Verified::Differs(_) | Verified::Failed(_)));
            let (word, detail) = match outcome {
                Verified::Equal { rows } => ("equal", format!("{rows} rows")),
                Verified::Repaired { rows, how } => ("repaired", format!("{rows} rows, {how}")),
                Verified::Differs(detail) => ("DIFFERS", detail),
                Verified::Failed(detail) => ("FAILED", detail),
                Verified::Passed(detail) => ("not compared", detail),
            };
            print(format_args!("  {word:<12}  {table}: {detail}"));
        }
    }
    let remedy = if options.repair { "" } else { " `tailrace verify --repair` reads differing rows again." };
    if unequal == 0 {
        Ok(())
    } else {
        Err(Failure::Failed(format!("{unequal} of the tables are not known to be equal.{remedy}")))
    }
}
