//! vLLM's `kv_transfer_params`, which ask for a ticket or bring one.

use rollick_core::Request;
use rollick_engine::{Handoff, RequestOutput};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;
use crate::kv::{Offer, PromptId, Redemption};
use crate::wire::fields::Fields;

pub(crate) const FIELD: &str = "kv_transfer_params";

#[derive(Clone, Default, PartialEq, Deserialize, Serialize, ToSchema)]
pub(crate) struct KvTransferParams {
    /// The other keys are a ticket, whose KV this server is to pull.
    do_remote_prefill: Option<bool>,
    /// Keeps the prompt's KV, and answers with a ticket for it.
    do_remote_decode: Option<bool>,
    /// A list for each prompt.
    remote_block_ids: Option<Vec<Vec<u32>>>,
    remote_engine_id: Option<String>,
    /// Whoever has it can read the KV, once.
    remote_request_id: Option<String>,
    remote_host: Option<String>,
    remote_port: Option<u16>,
    tp_size: Option<u32>,
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct KvField {
    kv_transfer_params: Option<KvTransferParams>,
}

/// A job's part in a prefill/decode split.
#[derive(Default)]
pub(crate) struct Split {
    offer: Option<Offer>,
    /// With the count of its prompts.
    ticket: Option<(Redemption, usize)>,
    prompts: Vec<PromptId>,
}

fn refuse<T>(problem: &str) -> Result<T, ApiError> {
    Err(ApiError::bad_request(FIELD, problem))
}

impl Split {
    /// Comes before all other fields, so that any refusal of those releases the ticket.
    /// `also_in` is the path of an object that may have the field in place of the top level.
    pub fn take(app: &App, fields: &mut Fields, also_in: &[&str]) -> Result<Self, ApiError> {
        let top = fields.take::<KvField>()?.kv_transfer_params;
        let nested = fields.peek::<KvField>(also_in)?.and_then(|field| field.kv_transfer_params);
        if top.is_some() && nested.is_some() && top != nested {
            fields.ignore(format!("{}.{FIELD}", also_in.join(".")));
        }
        top.or(nested).unwrap_or_default().into_split(app)
    }

    /// Starts the transfers that the requests need.
    pub fn begin(&mut self, requests: &[Request], streams: bool) -> Result<Vec<Handoff>, ApiError> {
        if streams && self.offer.is_some() {
            return refuse("has do_remote_decode, whose ticket cannot be streamed");
        }
        if let Some((_, count)) = self.ticket.as_ref().filter(|(_, count)| *count != requests.len())
        {
            return refuse(&format!("is a ticket for {count} prompts, not {}", requests.len()));
        }
        let mut handoffs: Vec<_> =
            requests.iter().map(|_| Handoff::new(self.offer.is_some())).collect();
        if self.offer.is_some() || self.ticket.is_some() {
            self.prompts = requests.iter().map(PromptId::new).collect();
        }
        if let Some((redemption, _)) = self.ticket.take() {
            redemption.start(&self.prompts, &mut handoffs);
        }
        Ok(handoffs)
    }

    /// Leases the KV of a prompt that has finished, if it has any, and returns its ids.
    pub fn lease(&self, index: usize, output: &mut RequestOutput) -> Option<Vec<u32>> {
        Some(self.offer.as_ref()?.lease(index, self.prompts[index], output.kv.take()?))
    }

    /// The ticket for the leased `ids` of every prompt.
    pub fn ticket(self, ids: Vec<Vec<u32>>) -> Option<KvTransferParams> {
        let offer = self.offer?;
        let ticket = KvTransferParams {
            do_remote_prefill: Some(true),
            do_remote_decode: Some(false),
            remote_block_ids: Some(ids),
            remote_engine_id: Some(offer.transport.engine_id.clone()),
            remote_request_id: Some(offer.request_id.clone()),
            remote_host: Some(offer.transport.host.clone()),
            remote_port: Some(offer.transport.port),
            tp_size: Some(1),
        };
        offer.confirm();
        Some(ticket)
    }
}

impl KvTransferParams {
    fn into_split(self, app: &App) -> Result<Split, ApiError> {
        let Self {
            do_remote_prefill,
            do_remote_decode,
            remote_block_ids,
            remote_engine_id,
            remote_request_id,
            remote_host,
            remote_port,
            tp_size,
        } = self;
        let (pulls, offers) = (do_remote_prefill == Some(true), do_remote_decode == Some(true));
        if !pulls && (remote_request_id.is_some() || remote_host.is_some()) {
            return refuse("has a ticket's keys, but do_remote_prefill is not true");
        }
        if !pulls && !offers {
            return Ok(Split::default());
        }
        let Some(transport) = &app.transport else {
            return refuse("needs a server that was started with --kv-port");
        };
        let mut split =
            Split { offer: offers.then(|| Offer::new(transport.clone())), ..Split::default() };
        if !pulls {
            return Ok(split);
        }
        let (Some(ids), Some(engine_id), Some(request_id), Some(host), Some(port)) =
            (remote_block_ids, remote_engine_id, remote_request_id, remote_host, remote_port)
        else {
            return refuse(
                "has do_remote_prefill, so it needs the prefiller's remote_block_ids, \
                 remote_engine_id, remote_request_id, remote_host and remote_port",
            );
        };
        if !transport.config.may_dial(&host) {
            return refuse(&format!("names the host {host:?}, which is not in --kv-peers"));
        }
        let redemption =
            Redemption::new(transport.clone(), (host, port), (&engine_id, &request_id));
        if tp_size.is_some_and(|size| size != 1) {
            return refuse("has a tp_size other than 1, so it is not from a Rollick server");
        }
        split.ticket = Some((redemption, ids.len()));
        Ok(split)
    }
}
