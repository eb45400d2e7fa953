//! Tells a statement that takes long from a connection that has died without a word.
//!
//! TCP's keepalives cannot, where a proxy answers them. Nor can a deadline, since a statement may rightly take hours.
//! So the server is asked, over another connection, whether it is still working for this one.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, atomic::AtomicBool},
    task::{Context, Poll, Waker},
    time::Duration,
};

use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Server, Session, row_gate::RowGate, traffic::Traffic};
use crate::model::testing;

/// How long a server may say nothing before its connection is in doubt.
pub fn silence_timeout() -> Duration {
    testing::interval("SILENCE_MS", Duration::from_secs(90))
}

/// What a channel shares with its watchdog.
pub struct Pulse(Mutex<Signs>);

struct Signs {
    traffic: Traffic,
    /// Whoever waits for bytes. With nobody, the silence is our own.
    reader: Option<Waker>,
    is_dead: bool,
    watchdog: Option<AbortOnDropHandle<()>>,
    gate: Option<RowGate>,
}

impl Pulse {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Signs {
            traffic: Traffic::new(),
            reader: None,
            is_dead: false,
            watchdog: None,
            gate: None,
        })))
    }

    pub fn sent(&self, bytes: &[u8]) {
        self.signs().traffic.sent(bytes);
    }

    pub fn received(&self, bytes: &[u8]) {
        let mut signs = self.signs();
        signs.traffic.received(bytes);
        signs.reader = None;
    }

    /// Returns the flag of [`RowGate::refused`].
    pub fn gate_rows(&self) -> Arc<AtomicBool> {
        self.signs().gate.get_or_insert_with(RowGate::new).refused.clone()
    }

    pub fn has_read_large_row(&self) -> bool {
        self.signs().gate.as_ref().is_some_and(RowGate::has_turn)
    }

    /// Ready if more bytes may be read.
    pub fn poll_admit(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Signs { gate, traffic, .. } = &mut *self.signs();
        gate.as_mut().map_or(Poll::Ready(Ok(())), |gate| gate.poll_admit(traffic.incoming_size(), cx))
    }

    /// Fails if there is no more use in waiting.
    pub fn wait(&self, reader: &Waker) -> io::Result<()> {
        let mut signs = self.signs();
        signs.reader = Some(reader.clone());
        if signs.is_dead { Err(io::Error::new(io::ErrorKind::TimedOut, "the connection fell silent")) } else { Ok(()) }
    }

    fn waits_at(&self) -> Option<u64> {
        let signs = self.signs();
        signs.reader.as_ref().and(signs.traffic.owed_at())
    }

    fn stop(&self) {
        let mut signs = self.signs();
        signs.is_dead = true;
        signs.reader.take().into_iter().for_each(Waker::wake);
    }

    fn signs(&self) -> MutexGuard<'_, Signs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Watchdog {
    pub server: Server,
    pub application_name: String,
    pub pid: i32,
    pub pulse: Weak<Pulse>,
}

impl Watchdog {
    /// It ends with its channel.
    pub fn start(self) {
        if let Some(pulse) = self.pulse.upgrade() {
            let task = AbortOnDropHandle::new(tokio::spawn(self.run()));
            pulse.signs().watchdog = Some(task);
        }
    }

    async fn run(self) {
        loop {
            let before = self.waits_at();
            let is_stalled = || before.is_some() && self.waits_at() == before;
            sleep(silence_timeout()).await;
            if !is_stalled() {
                continue;
            }
            let Ok(Some(session)) = timeout(silence_timeout(), self.ask()).await else { continue };
            // The statement may have ended just now, with its answer on the way.
            sleep(silence_timeout() / 4).await;
            if is_stalled() {
                return self.give_up(&session).await;
            }
        }
    }

    fn waits_at(&self) -> Option<u64> {
        self.pulse.upgrade()?.waits_at()
    }

    /// The session that has found our backend gone, or waiting for us. If the server cannot be asked, we wait on.
    async fn ask(&self) -> Option<Session> {
        let works = "
            SELECT FROM pg_stat_activity
            WHERE pid = $1 AND pid <> pg_backend_pid() AND coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite')";
        let session = self.server.connect_unwatched(&self.application_name).await.ok()?;
        session.query(works, &[&self.pid]).await.ok()?.is_empty().then_some(session)
    }

    /// The backend is ended too, or it would hold its locks against the next connection.
    async fn give_up(&self, session: &Session) {
        tracing::warn!("A connection to {} fell silent. Tailrace closes it.", self.server.side());
        let end = "
            SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE pid = $1 AND usename = session_user AND application_name = current_setting('application_name')";
        timeout(silence_timeout(), session.execute(end, &[&self.pid])).await.ok();
        self.pulse.upgrade().inspect(|pulse| pulse.stop());
    }
}
