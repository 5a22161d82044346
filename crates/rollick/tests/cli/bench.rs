//! `rollick bench`. Its speed is no test's business.

use rollick_model::DType;
use rollick_model::testing::TinyModel;
use serde_json::json;

use crate::workspace::{Workspace, parse};

#[test]
fn each_workload_is_reported_as_a_share_of_its_limit_unless_it_does_not_fit() {
    let workspace = Workspace::new();
    std::fs::create_dir(workspace.path("long")).unwrap();
    TinyModel::create(
        &workspace.path("long"),
        DType::Bf16,
        0,
        json!({"max_position_embeddings": 1025}),
    );
    let report = parse(&workspace.run("bench long --json").succeeds().stdout).remove(0);
    let rows = report["workloads"].as_array().unwrap();
    let names: Vec<_> = rows.iter().map(|row| &row["workload"]).collect();
    assert_eq!(names, ["grpo", "ragged", "single", "prefill"]);
    for row in rows {
        let [rate, limit, share] = ["rate", "limit", "share"].map(|key| row[key].as_f64().unwrap());
        assert!(rate > 0.0 && share == rate / limit, "{row}");
    }
    workspace
        .run("bench long --workload single --max-model-len 100")
        .fails("made 84 of 128 tokens");
}
