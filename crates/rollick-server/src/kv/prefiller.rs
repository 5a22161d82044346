//! The side that has the KV.

use std::sync::Arc;

use axum::serve::Listener;
use rollick_engine::{HeldKv, KvError};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, timeout};

use super::leases::Lease;
use super::protocol::{
    ALL_PROMPTS, Claim, Description, Frame, Order, PromptId, Secret, Status, TransferError,
};
use super::transport::{Transport, random_id};

/// Renewals keep a lease for at most this many terms. Without a bound, two full servers that each
/// wait to read from the other would wait for ever.
const MAX_TERMS: u32 = 20;

/// The leases of a request that is still being answered. Dropping it releases them.
pub(crate) struct Offer {
    pub transport: Arc<Transport>,
    /// Goes into the ticket, and only there: a client may choose a reply's id.
    pub request_id: String,
    secret: Secret,
    confirmed: bool,
}

impl Offer {
    pub fn new(transport: Arc<Transport>) -> Self {
        let request_id = random_id();
        let secret = Secret::new(&transport.engine_id, &request_id);
        Self { transport, request_id, secret, confirmed: false }
    }

    /// The term starts at once, since a batch's first prompts may hold the room that its last need.
    pub fn lease(&self, index: usize, prompt: PromptId, kv: Arc<HeldKv>) -> Vec<u32> {
        let (transport, ids) = (self.transport.clone(), kv.ids().to_vec());
        let claim = Claim { secret: self.secret, prompt: index as u32 };
        let expiry = Instant::now() + transport.config.lease;
        transport.leases.insert(claim, Lease { kv, prompt, expiry });
        tokio::spawn(async move {
            if transport.leases.expire(claim).await {
                transport.stats.lease_expired();
            }
        });
        ids
    }

    /// The ticket is on its way, so the leases start a new term and outlive this.
    pub fn confirm(mut self) {
        self.transport.leases.renew(self.secret, Instant::now() + self.transport.config.lease);
        self.confirmed = true;
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if !self.confirmed {
            self.transport.leases.release(self.secret);
        }
    }
}

pub(crate) async fn listen(mut listener: TcpListener, transport: Arc<Transport>) {
    loop {
        let ((stream, peer), transport) =
            (Listener::accept(&mut listener).await, transport.clone());
        tokio::spawn(async move {
            // The rest are no news: closing is how a decoder releases, and it reports its failures.
            if let Err(
                error @ (TransferError::Version(_) | TransferError::Kv(KvError::Device(_))),
            ) = serve(stream, &transport).await
            {
                tracing::warn!("no KV for {peer}: {error}");
            }
        });
    }
}

async fn serve(mut stream: TcpStream, transport: &Transport) -> Result<(), TransferError> {
    let (config, stream) = (&transport.config, &mut stream);
    stream.set_nodelay(true)?;
    let claim = timeout(config.timeout, Claim::receive(stream, config.lease)).await??;
    if claim.prompt == ALL_PROMPTS {
        transport.leases.release(claim.secret);
    }
    let Some(lease) = transport.leases.take(claim) else {
        return Ok(Status::NO_LEASE.send(stream).await?);
    };
    Status::OK.send(stream).await?;
    let order = timeout(MAX_TERMS * config.lease, await_read(stream, transport)).await;
    let outcome = match order.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(read) => send(stream, transport, &lease, read).await,
        Err(error) => Err(error),
    };
    if let Err(TransferError::Stalled(_)) = outcome {
        transport.stats.lease_expired();
    }
    outcome
}

async fn await_read(
    stream: &mut TcpStream,
    transport: &Transport,
) -> Result<(Description, usize), TransferError> {
    loop {
        match timeout(transport.config.lease, Order::receive(stream)).await?? {
            Order::Renew => {}
            Order::Read { description, start } => {
                return Ok((description, start as usize));
            }
        }
    }
}

async fn send(
    stream: &mut TcpStream,
    transport: &Transport,
    Lease { kv, prompt, .. }: &Lease,
    (wanted, start): (Description, usize),
) -> Result<(), TransferError> {
    let status = match kv.is_revoked() {
        true => Status::NO_LEASE,
        false => Description::new(&transport.numerics, kv, *prompt).compare(&wanted),
    };
    status.send(stream).await?;
    let mut buffer = Vec::new();
    for (frame, part) in Frame::all(kv, start).take_while(|_| status == Status::OK) {
        let sent = frame.send(|data| kv.read(&part, data), &mut buffer, stream);
        timeout(transport.config.lease, sent).await??;
    }
    Ok(())
}
