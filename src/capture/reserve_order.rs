//! Reserves values of `__transaction_order` for rows that are written to the target without passing the File Zone.

use tokio::sync::oneshot;

use super::Capture;
use crate::{
    model::{Error, Generation, Reason, Result},
    worker_state::Command,
};

impl Capture {
    /// Returns a number that comes after every change captured so far. No change or snapshot will ever share it.
    pub async fn reserve_order(&self) -> Result<Generation> {
        let (sender, reserved) = oneshot::channel();
        self.state.commands.send(Command::ReserveOrder(sender));
        let remedy = "Check the River's status, and try again.";
        reserved.await.map_err(|_| Error::new(Reason::Unreachable, "Capture was interrupted", remedy))
    }
}
