//! The side that wants the KV.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rollick_engine::{Handoff, KvError, KvImport};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::config::FailurePolicy;
use super::protocol::{
    ALL_PROMPTS, Claim, Description, Frame, Order, PromptId, Secret, Status, TransferError,
};
use super::transport::Transport;

const RENEWALS_PER_TERM: u32 = 6;
const MIN_RENEWAL_GAP: Duration = Duration::from_millis(10);

/// A ticket that is not yet in use. Dropping it, as any refusal does, releases its leases.
pub(crate) struct Redemption(Option<Source>);

#[derive(Clone)]
struct Source {
    transport: Arc<Transport>,
    host: String,
    port: u16,
    secret: Secret,
}

impl Redemption {
    /// The caller has checked that the host may be dialled.
    pub fn new(
        transport: Arc<Transport>,
        (host, port): (String, u16),
        (engine_id, request_id): (&str, &str),
    ) -> Self {
        Self(Some(Source { transport, host, port, secret: Secret::new(engine_id, request_id) }))
    }

    /// Pulls each prompt's KV when its request asks for it.
    pub fn start(mut self, prompts: &[PromptId], handoffs: &mut [Handoff]) {
        let source = self.0.take().expect("only this and a drop take it");
        for ((index, &prompt), handoff) in (0..).zip(prompts).zip(handoffs) {
            tokio::spawn(source.clone().pull(index, prompt, handoff.import()));
        }
    }
}

impl Drop for Redemption {
    fn drop(&mut self) {
        if let Some(source) = self.0.take() {
            // If this fails, the leases expire.
            tokio::spawn(async move { source.claim(ALL_PROMPTS).await });
        }
    }
}

impl Source {
    /// Returning closes the connection, which releases the lease.
    async fn pull(
        self,
        index: u32,
        prompt: PromptId,
        wanted: impl Future<Output = Option<KvImport>>,
    ) {
        let (mut claimed, mut wanted) = (self.claim(index).await, pin!(wanted));
        // A lost lease is no failure until the KV is needed: the prefix cache may have it all.
        let import = loop {
            let Ok((stream, term)) = &mut claimed else { break wanted.await };
            tokio::select! {
                import = &mut wanted => break import,
                () = sleep(MIN_RENEWAL_GAP.max(*term / RENEWALS_PER_TERM)) => {
                    if Order::Renew.send(stream).await.is_err() {
                        claimed = Err(TransferError::NoLease);
                    }
                }
            }
        };
        let Some(mut import) = import else { return };
        let (revoked, start) = (import.revoked(), Instant::now());
        let outcome = tokio::select! {
            () = revoked => return,
            outcome = async { self.read(claimed?.0, prompt, &mut import).await } => outcome,
        };
        match outcome {
            Ok(bytes) => {
                self.transport.stats.transferred(bytes, start.elapsed());
                import.commit();
            }
            Err(TransferError::Kv(KvError::Revoked)) => {}
            Err(error) => {
                let cause = format!("{}:{}: {error}", self.host, self.port);
                self.transport.stats.failures.inc();
                if self.transport.config.failure_policy == FailurePolicy::Fail {
                    tracing::warn!("a KV transfer failed, and so does its request: {cause}");
                    import.fail(cause);
                } else {
                    tracing::warn!("a KV transfer failed, so its prompt is computed here: {cause}");
                }
            }
        }
    }

    /// The connection, and the lease's term.
    async fn claim(&self, prompt: u32) -> Result<(TcpStream, Duration), TransferError> {
        let claim = async {
            let mut stream = TcpStream::connect((self.host.as_str(), self.port)).await?;
            stream.set_nodelay(true)?;
            let term = Claim { secret: self.secret, prompt }.exchange(&mut stream).await?;
            Ok((stream, term))
        };
        timeout(self.transport.config.timeout, claim).await?
    }

    /// Returns the count of KV bytes.
    async fn read(
        &self,
        mut stream: TcpStream,
        prompt: PromptId,
        import: &mut KvImport,
    ) -> Result<usize, TransferError> {
        let (patience, start) = (self.transport.config.timeout, import.start());
        let description = Description::new(&self.transport.numerics, import.held(), prompt);
        Order::Read { description, start: start as u32 }.send(&mut stream).await?;
        timeout(patience, Status::expect_ok(&mut stream)).await??;
        let (mut buffer, mut bytes) = (Vec::new(), 0);
        for (frame, part) in Frame::all(import.held(), start) {
            let data = timeout(patience, frame.receive(&mut buffer, &mut stream)).await??;
            import.write(&part, data)?;
            bytes += data.len();
        }
        Ok(bytes)
    }
}
