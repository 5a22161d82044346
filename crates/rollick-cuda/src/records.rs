//! What the selector and the router wrote, as the scheduler reads it.

use rollick_core::{Logprob, SampleError, Selected, StepOutput, Token};

use crate::layout::{LogitRow, Record};

pub(crate) fn record_words(
    top_logprobs: u32,
    token_ids: usize,
    mask: bool,
    vocab_size: usize,
) -> usize {
    Record::WORDS
        + 2 * top_logprobs as usize
        + token_ids
        + if mask { vocab_size.div_ceil(32) } else { 0 }
}

/// Reads what `steps` steps wrote for these outputs.
pub(crate) fn read_records(outputs: &[LogitRow], steps: usize, bytes: &[u8]) -> StepOutput {
    let mut results = StepOutput::default();
    for output in outputs.iter().filter(|output| output.record_words > 0 && output.depth == 0) {
        let records = bytes[4 * output.record as usize..].chunks(4 * output.record_words as usize);
        let mut tokens = records.map_while(|record| read_record(record, output));
        match output.kind {
            LogitRow::PICK => {
                results.picks.push(tokens.take(steps * output.chain as usize).collect())
            }
            _ => results.scores.push(tokens.next().expect("a scored row is live")),
        }
    }
    results
}

/// The experts of these rows of the device's, which has `width` for each.
pub(crate) fn read_routes(rows: &[usize], width: usize, bytes: &[u8]) -> Vec<u16> {
    let ids = rows.iter().flat_map(|row| &bytes.as_chunks().0[row * width..][..width]);
    ids.copied().map(u16::from_le_bytes).collect()
}

fn read_record(bytes: &[u8], output: &LogitRow) -> Option<Result<Selected, SampleError>> {
    let (head, lists) = bytes.split_at(size_of::<Record>());
    let Record { status, id, logprob, rank, listed, entropy } = bytemuck::pod_read_unaligned(head);
    match status {
        Record::DONE => {}
        Record::NOT_FINITE => return Some(Err(SampleError::NonFinite)),
        _ => return None,
    }
    let (top, rest) = lists.as_chunks().0.split_at(2 * output.top_logprobs as usize);
    let (chosen, bits) = rest.split_at(output.token_id_count as usize);
    let entry = |&[id, logprob]: &[[u8; 4]; 2]| Logprob {
        id: u32::from_le_bytes(id),
        logprob: f32::from_le_bytes(logprob),
    };
    let top = top.as_chunks().0[..listed as usize].iter().map(entry).collect();
    let mut mask = Vec::new();
    for (first, word) in (0..).step_by(32).zip(bits.iter().copied().map(u32::from_le_bytes)) {
        mask.extend(
            (0..32 - word.leading_zeros())
                .filter(|bit| word >> bit & 1 == 1)
                .map(|bit| first + bit),
        );
    }
    let chosen = chosen.iter().copied().map(f32::from_le_bytes).collect();
    let entropy = (output.wants_entropy != 0).then_some(entropy);
    Some(Ok(Selected::new(Token { id, logprob, rank, top, mask }, entropy, chosen)))
}
