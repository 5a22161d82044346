//! The selector's state on the device: parameters, noise, and a bias and marks for each id.

use std::collections::BTreeMap;

use rollick_core::Selection;

use crate::CudaError;
use crate::allocator::Allocator;
use crate::gpu::{DevicePtr, Gpu, Launch};
use crate::layout::{Entry, InitParams, Slot, SlotInit, padded};

pub(crate) struct Slots {
    pub states: DevicePtr,
    pub marks: DevicePtr,
    pub bias: DevicePtr,
    stride: usize,
    inits: DevicePtr,
    /// Has room for `stride` entries, which is more than one slot can have.
    entries: DevicePtr,
}

impl Slots {
    pub fn new(vocab_size: usize, count: usize, memory: &mut Allocator) -> Result<Self, CudaError> {
        let stride = padded(vocab_size);
        let mut alloc = |bytes| memory.alloc("the selector's state", bytes);
        Ok(Self {
            states: alloc(count * size_of::<Slot>())?,
            marks: alloc(count * stride * 4)?,
            bias: alloc(count * stride * 4)?,
            stride,
            inits: alloc(count * size_of::<SlotInit>())?,
            entries: alloc(stride * size_of::<Entry>())?,
        })
    }

    pub fn init(
        &self,
        gpu: &mut dyn Gpu,
        samples: &[rollick_core::SlotInit],
    ) -> Result<(), CudaError> {
        let (mut inits, mut entries) = (Vec::new(), Vec::new());
        for sample in samples {
            let own = entries_of(sample);
            if entries.len() + own.len() > self.stride {
                self.flush(gpu, &mut inits, &mut entries)?;
            }
            inits.push(SlotInit {
                state: state_of(sample),
                slot: sample.slot as u32,
                first_entry: entries.len() as u32,
                entries: own.len() as u32,
                unused: 0,
            });
            entries.extend(own.into_values());
        }
        self.flush(gpu, &mut inits, &mut entries)
    }

    fn flush(
        &self,
        gpu: &mut dyn Gpu,
        inits: &mut Vec<SlotInit>,
        entries: &mut Vec<Entry>,
    ) -> Result<(), CudaError> {
        if inits.is_empty() {
            return Ok(());
        }
        gpu.upload(self.inits, bytemuck::cast_slice(inits))?;
        gpu.upload(self.entries, bytemuck::cast_slice(entries))?;
        let launch = Launch::new("init_slots", [inits.len(), 1], (self.stride / 4).min(1024), 0);
        inits.clear();
        entries.clear();
        let &Self { states: slots, marks, bias, stride, inits, entries } = self;
        launch.run(
            gpu,
            InitParams { inits, entries, slots, marks, bias, stride: stride as u32, unused: 0 },
        )
    }
}

fn state_of(sample: &rollick_core::SlotInit) -> Slot {
    let (selection, noise): (&Selection, _) = (&sample.selection, sample.noise());
    let restricted = !selection.allowed_ids.is_empty();
    let flags = [
        (Slot::GREEDY, selection.temperature == 0.0),
        (Slot::EDITS, restricted || !selection.logit_bias.is_empty() || selection.has_penalties()),
        (Slot::RESTRICTED, restricted),
        (Slot::PROCESSED_LOGPROBS, selection.logprobs_scale().is_none()),
        (Slot::RETURNS_MASK, selection.return_mask),
    ];
    Slot {
        seed: noise.seed,
        context: noise.context,
        min_p_reach: selection.min_p_reach(),
        position: noise.position as u32,
        generated: sample.output.len() as u32,
        scale: selection.scale(),
        top_p: selection.top_p,
        repetition_penalty: selection.repetition_penalty,
        presence_penalty: selection.presence_penalty,
        frequency_penalty: selection.frequency_penalty,
        logprobs_scale: selection.logprobs_scale().unwrap_or(1.0),
        top_k: selection.top_k,
        min_tokens: selection.min_tokens,
        max_tokens: selection.max_tokens,
        flags: flags.iter().filter(|(_, set)| *set).map(|(flag, _)| flag).sum(),
        ..Slot::default()
    }
}

fn entries_of(sample: &rollick_core::SlotInit) -> BTreeMap<u32, Entry> {
    let selection = &*sample.selection;
    let bias = if selection.allowed_ids.is_empty() { 0.0 } else { f32::NEG_INFINITY };
    let mut entries = BTreeMap::new();
    let mut edit = |ids: &[u32], change: &dyn Fn(&mut Entry)| {
        ids.iter()
            .for_each(|&id| change(entries.entry(id).or_insert(Entry { id, marks: 0, bias })));
    };
    edit(&selection.allowed_ids, &|entry| entry.bias = 0.0);
    selection.logit_bias.iter().for_each(|&(id, bias)| edit(&[id], &|entry| entry.bias += bias));
    edit(&selection.stop_ids, &|entry| entry.marks |= Entry::STOPS);
    edit(&selection.early_masked_ids, &|entry| entry.marks |= Entry::MASKED_EARLY);
    if selection.has_penalties() {
        edit(&sample.prompt, &|entry| entry.marks |= Entry::IN_PROMPT);
        edit(&sample.output, &|entry| entry.marks += 1);
    }
    entries
}
