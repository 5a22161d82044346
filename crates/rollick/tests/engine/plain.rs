//! The model as its papers write it: f64, no cache, no batch, and no code shared with the engine.

use rollick_model::testing::TinyModel;

/// The logits after each token. It knows the default rope, biases, head norms and a Mistral window.
pub fn logits(model: &TinyModel, tokens: &[u32]) -> Vec<Vec<f64>> {
    let size = |key: &str| model.config[key].as_u64().map(|size| size as usize);
    let (head_dim, hidden) = (size("head_dim").unwrap(), size("hidden_size").unwrap());
    let group = size("num_attention_heads").unwrap() / size("num_key_value_heads").unwrap();
    let tensor = |name: String| model.tensors.get(&name).map(|(_, values)| values);
    let linear = |name: &str, x: &[f64]| -> Vec<f64> {
        let bias = tensor(format!("{name}.bias"));
        let rows = tensor(format!("{name}.weight")).unwrap().chunks(x.len()).enumerate();
        rows.map(|(i, row)| dot(row, x) + bias.map_or(0.0, |bias| bias[i].into())).collect()
    };
    let norm = |name: &str, x: &[f64]| -> Vec<f64> {
        let Some(weight) = tensor(format!("{name}.weight")) else { return x.into() };
        let rms = (dot(x, x) / x.len() as f64 + 1e-6).sqrt();
        x.iter().zip(weight).map(|(x, &weight)| x / rms * f64::from(weight)).collect()
    };

    let table = tensor("model.embed_tokens.weight".into()).unwrap();
    let embed =
        |&id: &u32| table[id as usize * hidden..][..hidden].iter().map(|&x| x.into()).collect();
    let mut states: Vec<Vec<f64>> = tokens.iter().map(embed).collect();
    for layer in 0..size("num_hidden_layers").unwrap() {
        let name = |name: &str| format!("model.layers.{layer}.{name}");
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for (position, state) in states.iter_mut().enumerate() {
            let x = norm(&name("input_layernorm"), state);
            let heads = |of: &str| -> Vec<Vec<f64>> {
                let all = linear(&name(&format!("self_attn.{of}_proj")), &x);
                let normed = all
                    .chunks(head_dim)
                    .map(|head| norm(&name(&format!("self_attn.{of}_norm")), head));
                normed.map(|head| rotate(&head, if of == "v" { 0 } else { position })).collect()
            };
            keys.push(heads("k"));
            values.push(heads("v"));
            let first = (position + 1).saturating_sub(size("sliding_window").unwrap_or(usize::MAX));
            let mut attended = Vec::new();
            for (head, query) in heads("q").iter().enumerate() {
                let scores = keys[first..]
                    .iter()
                    .map(|key| dot(&key[head / group], query) / (head_dim as f64).sqrt());
                let weights: Vec<f64> =
                    log_softmax(&scores.collect::<Vec<_>>()).iter().map(|x| x.exp()).collect();
                let column = |d: usize| {
                    values[first..].iter().map(|value| value[head / group][d]).collect::<Vec<_>>()
                };
                attended.extend((0..head_dim).map(|d| dot(&column(d), &weights)));
            }
            add(state, linear(&name("self_attn.o_proj"), &attended));

            let x = norm(&name("post_attention_layernorm"), state);
            let (gate, up) = (linear(&name("mlp.gate_proj"), &x), linear(&name("mlp.up_proj"), &x));
            let gated: Vec<f64> =
                gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
            add(state, linear(&name("mlp.down_proj"), &gated));
        }
    }
    let head =
        if tensor("lm_head.weight".into()).is_some() { "lm_head" } else { "model.embed_tokens" };
    states.iter().map(|state| linear(head, &norm("model.norm", state))).collect()
}

pub fn log_softmax(x: &[f64]) -> Vec<f64> {
    let max = x.iter().copied().fold(f64::MIN, f64::max);
    let log_total = x.iter().map(|x| (x - max).exp()).sum::<f64>().ln();
    x.iter().map(|x| x - max - log_total).collect()
}

fn dot(a: &[impl Into<f64> + Copy], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(&a, b)| a.into() * b).sum()
}

fn add(sum: &mut [f64], term: Vec<f64>) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
}

fn rotate(head: &[f64], position: usize) -> Vec<f64> {
    let half = head.len() / 2;
    let turned = |i: usize| {
        let (sin, cos) =
            (position as f64 / 10_000f64.powf((i % half) as f64 / half as f64)).sin_cos();
        head[i] * cos + sin * if i < half { -head[i + half] } else { head[i - half] }
    };
    (0..head.len()).map(turned).collect()
}
