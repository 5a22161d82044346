//! SGLang's routes that bring weights: from a folder, or in buckets over a process group.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Json, Router};
use rollick_engine::NamedTensor;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::bucket::{Bucket, Plan};
use crate::app::App;
use crate::controls::collective::{GroupBackend, Membership};
use crate::controls::{groups, staging};
use crate::error::ApiError;
use crate::unsupported::refusing;
use crate::updates::{update_from_buckets, update_from_folder};
use crate::wire::body::Body;
use crate::wire::fields::Fields;
use crate::wire::options::Reply;

const MAX_GROUP_NAME_BYTES: usize = 256;
const MAX_WORLD_SIZE: u32 = 16_384;

fn success(ignored: HeaderMap, message: &str) -> Reply {
    Ok((ignored, Json(json!({"success": true, "message": message}))))
}

#[derive(Deserialize, ToSchema)]
struct UpdateOptions {
    /// Without it, and without a pause, requests in progress finish on the old weights.
    abort_all_requests: Option<bool>,
    /// An update always empties the prefix cache.
    #[expect(dead_code, reason = "both values give the same samples")]
    flush_cache: Option<bool>,
}

impl UpdateOptions {
    fn follow(&self, app: &App) {
        if self.abort_all_requests == Some(true) {
            app.queue.abort_all();
        }
    }
}

#[derive(ToSchema)]
struct DiskRequest {
    #[serde(flatten)]
    checkpoint: DiskCheckpoint,
    #[serde(flatten)]
    options: UpdateOptions,
}

#[derive(Deserialize, ToSchema)]
struct DiskCheckpoint {
    /// A whole checkpoint's folder, on the server's file system.
    #[schema(value_type = String)]
    model_path: PathBuf,
    /// Labels the tokens that the new weights give. The default is their fingerprint.
    weight_version: Option<String>,
    /// `auto` or `safetensors`.
    load_format: Option<String>,
}

/// Replace the weights with a checkpoint's, all or nothing
#[utoipa::path(post, path = "/update_weights_from_disk", request_body = DiskRequest, responses(
    (status = 200, description = "`success`, once the weights are in use", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn update_weights_from_disk(State(app): State<Arc<App>>, body: Body) -> Reply {
    let read = |_: &App, fields: &mut Fields| {
        Ok(DiskRequest { checkpoint: fields.take()?, options: fields.take()? })
    };
    let (ignored, DiskRequest { checkpoint, options }) = body.parse(app.clone(), read).await?;
    let DiskCheckpoint { model_path, weight_version, load_format } = checkpoint;
    if !matches!(load_format.as_deref(), None | Some("auto" | "safetensors")) {
        return Err(ApiError::bad_request("load_format", "must be auto or safetensors"));
    }
    let accepted = move |app: &App| options.follow(app);
    // A task of its own, so that a client that leaves does not undo what it asked for.
    tokio::spawn(update_from_folder(app, "model_path", model_path, weight_version, true, accepted))
        .await??;
    success(ignored, "the weights are in use")
}

#[derive(Deserialize, ToSchema)]
struct GroupName {
    /// The default is `weight_update_group`.
    group_name: Option<String>,
}

impl GroupName {
    fn get(self) -> Result<String, ApiError> {
        let name = self.group_name.unwrap_or_else(|| "weight_update_group".into());
        if !(1..=MAX_GROUP_NAME_BYTES).contains(&name.len()) {
            let problem = format!("must have 1 to {MAX_GROUP_NAME_BYTES} bytes");
            return Err(ApiError::bad_request("group_name", &problem));
        }
        Ok(name)
    }
}

#[derive(ToSchema)]
struct JoinRequest {
    #[serde(flatten)]
    rendezvous: Rendezvous,
    #[serde(flatten)]
    group: GroupName,
}

#[derive(Deserialize, ToSchema)]
struct Rendezvous {
    /// Where rank 0 has its store. It must be in `--weight-senders`.
    master_address: String,
    master_port: u16,
    /// The server's rank.
    rank_offset: u32,
    world_size: u32,
    /// The default is `nccl`.
    backend: Option<GroupBackend>,
}

/// Join a trainer's torch.distributed group, and drop any half-sent update
#[utoipa::path(post, path = "/init_weights_update_group", request_body = JoinRequest, responses(
    (status = 200, description = "`success`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn init_weights_update_group(State(app): State<Arc<App>>, body: Body) -> Reply {
    app.controls.groups.host()?;
    let read = |_: &App, fields: &mut Fields| {
        Ok(JoinRequest { rendezvous: fields.take()?, group: fields.take()? })
    };
    let (ignored, JoinRequest { rendezvous, group }) = body.parse(app.clone(), read).await?;
    let Rendezvous { master_address, master_port: port, rank_offset: rank, world_size, backend } =
        rendezvous;
    if !(2..=MAX_WORLD_SIZE).contains(&world_size) {
        return Err(ApiError::bad_request("world_size", &format!("must be 2 to {MAX_WORLD_SIZE}")));
    }
    if !(1..world_size).contains(&rank) {
        let problem = "must be above the sender's rank of 0, and below world_size";
        return Err(ApiError::bad_request("rank_offset", problem));
    }
    if port == 0 {
        return Err(ApiError::bad_request("master_port", "must not be 0"));
    }
    let (name, backend) = (group.get()?, backend.unwrap_or_default());
    let address = app.config.senders.resolve(&master_address).await.inspect_err(|_| {
        // The sender is waiting for the group, and may never show the reply.
        tracing::warn!("{master_address:.256?} is not a host in --weight-senders");
    })?;
    app.controls.staging.discard();
    let membership = Membership { name, address, port, rank, world_size, backend };
    let join =
        async move { app.controls.groups.join(membership, app.config.senders.timeout()).await };
    tokio::spawn(join).await??;
    success(ignored, "the server has joined the group")
}

#[derive(ToSchema)]
struct BucketRequest {
    #[serde(flatten)]
    bucket: Bucket,
    #[serde(flatten)]
    group: GroupName,
    #[serde(flatten)]
    options: UpdateOptions,
}

/// Receive a bucket of tensors, for /continue_generation to apply
#[utoipa::path(post, path = "/update_weights_from_distributed", request_body = BucketRequest, responses(
    (status = 200, description = "`success`, once they have come", body = Object),
    (status = "default", description = "A refusal, which drops the earlier buckets too", body = ApiError),
))]
pub(super) async fn update_weights_from_distributed(
    State(app): State<Arc<App>>,
    body: Body,
) -> Reply {
    app.controls.groups.host()?;
    let read = |app: &App, fields: &mut Fields| {
        let request = BucketRequest {
            bucket: fields.take()?,
            group: fields.take()?,
            options: fields.take()?,
        };
        let BucketRequest { bucket, group, options } = request;
        Ok((group.get()?, bucket.weight_version.clone(), bucket.plan(&app.engine), options))
    };
    let (ignored, (group, version, plan, options)) = body.parse(app.clone(), read).await?;
    // A task of its own: the sender's broadcasts come whether or not its HTTP client stays.
    let update = async move {
        let (staging, paused) = (&app.controls.staging, app.engine.status().paused);
        let round = staging.begin(version.clone());
        let tensors = receive(&app, &group, plan).await.inspect_err(|_| staging.fail(round))?;
        options.follow(&app);
        if !paused {
            let advice = "to send a model in several buckets, call /pause_generation first";
            update_from_buckets(app.clone(), staging::whole(tensors, version), advice).await?;
            return Ok("the weights are in use");
        }
        if !staging.add(round, tensors) {
            let message = "the update that this bucket is part of was dropped while it came";
            return Err(ApiError::new(StatusCode::CONFLICT, None, message));
        }
        Ok("the bucket is kept until /continue_generation")
    };
    success(ignored, tokio::spawn(update).await??)
}

async fn receive(
    app: &App,
    group: &str,
    plan: Result<Plan, ApiError>,
) -> Result<Vec<NamedTensor>, ApiError> {
    let groups = &app.controls.groups;
    // Leaving makes the sender's broadcast fail, where it would wait.
    let Plan { tensors, fault } = plan.inspect_err(|_| _ = groups.leave(group))?;
    let received = groups.receive(group, tensors, app.config.senders.timeout()).await;
    fault.map_or(received, Err)
}

/// Leave a trainer's group
#[utoipa::path(post, path = "/destroy_weights_update_group", request_body = GroupName, responses(
    (status = 200, description = "`success`", body = Object),
    (status = "default", description = "A refusal", body = ApiError),
))]
pub(super) async fn destroy_weights_update_group(State(app): State<Arc<App>>, body: Body) -> Reply {
    app.controls.groups.host()?;
    let read = |_: &App, fields: &mut Fields| fields.take::<GroupName>()?.get();
    let (ignored, name) = body.parse(app.clone(), read).await?;
    if !app.controls.groups.leave(&name) {
        return Err(groups::unknown(&name));
    }
    success(ignored, "the server has left the group")
}

/// The calls of slime's that Rollick lacks, each with a way that works.
pub(super) fn refusals() -> Router<Arc<App>> {
    refusing(&[
        (
            "/update_weights_from_tensor",
            "use /update_weights_from_disk or /update_weights_from_distributed, and run slime \
             without --colocate",
        ),
        (
            "/pull_weights",
            "have slime write full checkpoints to a folder that this server can read, and leave \
             out --update-weight-local-checkpoint-dir",
        ),
        ("/post_process_weights", "send weights that are not quantized"),
        ("/weights_checker", "compare the fingerprint at /weight_info with a fresh server's"),
    ])
}
