//! The bytes on a transfer's connection, which docs/disaggregation.md lays out.
//!
//! Every message has a size that the reader knows beforehand, so a peer cannot make it allocate.

use std::io;
use std::time::Duration;

use rollick_core::Request;
use rollick_engine::{HeldKv, KvError, KvPart};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use twox_hash::XxHash3_128;

const MAGIC: [u8; 4] = *b"RLKV";
const VERSION: u32 = 1;
/// A frame stays in the L2 cache between its copy, its hash and the socket.
const FRAME_BYTES: usize = 256 << 10;
const CHECKSUM_BYTES: usize = 16;
/// In place of a prompt's index, it gives up all the leases of a ticket.
pub(super) const ALL_PROMPTS: u32 = u32::MAX;

type Digest = [u8; 32];

#[derive(Debug, thiserror::Error)]
pub(super) enum TransferError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the peer was silent for too long")]
    Stalled(#[from] tokio::time::error::Elapsed),
    #[error("the peer does not speak Rollick's KV protocol")]
    Foreign,
    #[error("the peer speaks version {0} of the KV protocol, and this server {VERSION}")]
    Version(u32),
    #[error("the lease has expired, was used before, or was dropped by an update")]
    NoLease,
    #[error("the two sides differ in {0}")]
    Mismatch(&'static str),
    #[error("a checksum is wrong")]
    Checksum,
    #[error(transparent)]
    Kv(#[from] KvError),
}

/// Names the leases of one ticket. It is a hash, so a lookup's time says nothing of a ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Secret(Digest);

impl Secret {
    pub fn new(engine_id: &str, request_id: &str) -> Self {
        Self(blake3::keyed_hash(&digest(engine_id), request_id.as_bytes()).into())
    }
}

fn digest(bytes: impl AsRef<[u8]>) -> Digest {
    blake3::hash(bytes.as_ref()).into()
}

#[derive(Clone, Copy)]
pub(crate) struct PromptId {
    tokens: Digest,
    salt: Digest,
    /// Its digest, if the request has one.
    adapter: Option<Digest>,
}

impl PromptId {
    pub fn new(request: &Request) -> Self {
        let tokens: Vec<u8> = request.token_ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        Self {
            tokens: digest(tokens),
            salt: digest(request.cache_salt.as_deref().unwrap_or("")),
            adapter: request.adapter.as_ref().map(|adapter| digest(adapter.digest())),
        }
    }
}

/// All that KV depends on, in the order of [`FACETS`].
#[derive(Debug, PartialEq)]
pub(super) struct Description([Digest; 5]);

const FACETS: [&str; 5] = [
    "their back end or --precision",
    "KV layout or --enable-return-routed-experts",
    "their weights or adapter",
    "the prompt",
    "cache_salt",
];

impl Description {
    pub fn new(numerics: &str, kv: &HeldKv, prompt: PromptId) -> Self {
        Self([
            digest(numerics),
            digest(kv.format()),
            digest([kv.fingerprint.as_bytes(), prompt.adapter.as_slice().as_flattened()].concat()),
            prompt.tokens,
            prompt.salt,
        ])
    }

    pub fn compare(&self, other: &Self) -> Status {
        let differing = self.0.iter().zip(&other.0).position(|(own, other)| own != other);
        differing.map_or(Status::OK, |facet| Status(2 + facet as u8))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Status(u8);

impl Status {
    pub const OK: Self = Self(0);
    pub const NO_LEASE: Self = Self(1);

    pub async fn send(self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_u8(self.0).await
    }

    pub async fn expect_ok(stream: &mut (impl AsyncRead + Unpin)) -> Result<(), TransferError> {
        match stream.read_u8().await? {
            0 => Ok(()),
            1 => Err(TransferError::NoLease),
            code => Err(FACETS
                .get(usize::from(code) - 2)
                .map_or(TransferError::Foreign, |facet| TransferError::Mismatch(facet))),
        }
    }
}

fn preface() -> Vec<u8> {
    [MAGIC, VERSION.to_le_bytes()].concat()
}

async fn expect_preface(stream: &mut (impl AsyncRead + Unpin)) -> Result<(), TransferError> {
    match (stream.read_u32_le().await?.to_le_bytes(), stream.read_u32_le().await?) {
        (MAGIC, VERSION) => Ok(()),
        (MAGIC, version) => Err(TransferError::Version(version)),
        _ => Err(TransferError::Foreign),
    }
}

/// The decoder's first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    pub secret: Secret,
    pub prompt: u32,
}

impl Claim {
    /// Returns how long the prefiller keeps the lease without a renewal.
    pub async fn exchange(
        self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<Duration, TransferError> {
        stream
            .write_all(&[&preface(), &self.secret.0[..], &self.prompt.to_le_bytes()].concat())
            .await?;
        expect_preface(stream).await?;
        let lease = Duration::from_millis(stream.read_u32_le().await?.into());
        Status::expect_ok(stream).await.map(|()| lease)
    }

    /// The caller then sends a [`Status`].
    pub async fn receive(
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        lease: Duration,
    ) -> Result<Self, TransferError> {
        let millis = (lease.as_millis() as u32).to_le_bytes();
        stream.write_all(&[&preface(), &millis[..]].concat()).await?;
        expect_preface(stream).await?;
        let mut secret = Secret([0; 32]);
        stream.read_exact(&mut secret.0).await?;
        Ok(Self { secret, prompt: stream.read_u32_le().await? })
    }
}

/// What a decoder says once it has a lease.
#[derive(Debug, PartialEq)]
pub(super) enum Order {
    Renew,
    Read { description: Description, start: u32 },
}

impl Order {
    pub async fn send(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let Self::Read { description, start } = self else { return stream.write_u8(0).await };
        stream.write_all(&[&[1], description.0.as_flattened(), &start.to_le_bytes()].concat()).await
    }

    pub async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> Result<Self, TransferError> {
        match stream.read_u8().await? {
            0 => Ok(Self::Renew),
            1 => {
                let mut description = Description([[0; 32]; 5]);
                stream.read_exact(description.0.as_flattened_mut()).await?;
                Ok(Self::Read { description, start: stream.read_u32_le().await? })
            }
            _ => Err(TransferError::Foreign),
        }
    }
}

/// A part of the KV, and then a checksum.
pub(super) struct Frame {
    /// Seeds the checksum, so that a frame in the wrong place fails it too.
    number: u64,
    data_bytes: usize,
}

impl Frame {
    pub fn all(kv: &HeldKv, start: usize) -> impl Iterator<Item = (Self, KvPart)> + use<> {
        let parts = kv.parts(start, FRAME_BYTES).zip(0..);
        parts.map(|(part, number)| (Self { number, data_bytes: part.bytes }, part))
    }

    pub async fn send(
        &self,
        fill: impl FnOnce(&mut [u8]) -> Result<(), KvError>,
        buffer: &mut Vec<u8>,
        stream: &mut (impl AsyncWrite + Unpin),
    ) -> Result<(), TransferError> {
        let frame = self.room(buffer);
        let (data, checksum) = frame.split_at_mut(self.data_bytes);
        fill(data)?;
        checksum.copy_from_slice(&self.checksum(data));
        Ok(stream.write_all(frame).await?)
    }

    pub async fn receive<'a>(
        &self,
        buffer: &'a mut Vec<u8>,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Result<&'a [u8], TransferError> {
        let frame = self.room(buffer);
        stream.read_exact(frame).await?;
        let (data, checksum) = frame.split_at(self.data_bytes);
        if checksum == self.checksum(data) { Ok(data) } else { Err(TransferError::Checksum) }
    }

    fn room<'a>(&self, buffer: &'a mut Vec<u8>) -> &'a mut [u8] {
        buffer.resize(buffer.len().max(self.data_bytes + CHECKSUM_BYTES), 0);
        &mut buffer[..self.data_bytes + CHECKSUM_BYTES]
    }

    fn checksum(&self, data: &[u8]) -> [u8; CHECKSUM_BYTES] {
        XxHash3_128::oneshot_with_seed(self.number, data).to_le_bytes()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{join, sink};

    use super::*;

    /// Runs `read` on `valid` with random damage, and counts the messages that it accepts.
    fn fuzz(valid: &[u8], read: impl Fn(&[u8]) -> bool) -> usize {
        assert!(read(valid));
        assert!((0..valid.len()).all(|len| !read(&valid[..len])), "a cut message was accepted");
        let mut rng = fastrand::Rng::with_seed(0);
        let mut damaged = || {
            let mut bytes = valid.to_vec();
            let place = rng.usize(..bytes.len());
            bytes[place] ^= rng.u8(1..);
            bytes
        };
        (0..5000).filter(|_| read(&damaged())).count()
    }

    #[test]
    fn a_damaged_message_is_refused_or_reads_as_another() {
        let claim = Claim { secret: Secret::new("engine", "request"), prompt: 3 };
        let mut sent = Vec::new();
        _ = claim.exchange(&mut join(&[][..], &mut sent)).now_or_never();
        let same_claim = |bytes: &[u8]| {
            let mut stream = join(bytes, sink());
            let read = Claim::receive(&mut stream, Duration::ZERO).now_or_never().unwrap();
            read.is_ok_and(|read| read == claim)
        };
        assert_eq!(fuzz(&sent, same_claim), 0);

        let answer = [&preface()[..], &[9, 0, 0, 0, 0]].concat();
        let same_answer = |bytes: &[u8]| {
            let read = claim.exchange(&mut join(bytes, sink())).now_or_never().unwrap();
            read.is_ok_and(|lease| lease == Duration::from_millis(9))
        };
        assert_eq!(fuzz(&answer, same_answer), 0);

        let order = Order::Read { description: Description([[7; 32]; 5]), start: 2 };
        let mut sent = Vec::new();
        order.send(&mut sent).now_or_never().unwrap().unwrap();
        let same_order = |mut bytes: &[u8]| {
            Order::receive(&mut bytes).now_or_never().unwrap().is_ok_and(|read| read == order)
        };
        assert_eq!(fuzz(&sent, same_order), 0);
    }

    #[test]
    fn a_frame_that_is_damaged_or_out_of_place_is_refused() {
        let frames = [0, 1].map(|number| Frame { number, data_bytes: 300 });
        let sent = [&[5; 300][..], &frames[0].checksum(&[5; 300])].concat();
        let accepts = |frame: &Frame, mut bytes: &[u8]| {
            frame.receive(&mut Vec::new(), &mut bytes).now_or_never().unwrap().is_ok()
        };
        assert_eq!(fuzz(&sent, |bytes| accepts(&frames[0], bytes)), 0);
        assert!(!accepts(&frames[1], &sent));
    }
}
