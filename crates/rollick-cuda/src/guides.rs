//! Guides run on the host. A guided row takes its mask to the device with the plan.

use std::collections::HashMap;

use rollick_core::{Allowed, Guide, SampleError, Slot, StepOutput, StepPlan};

/// A guided sample's part in a plan.
struct Masks {
    slot: Slot,
    /// For its next token, and for the one after each draft.
    allowed: Result<Vec<Allowed>, SampleError>,
}

#[derive(Default)]
pub(crate) struct Guides {
    by_slot: HashMap<Slot, Box<dyn Guide>>,
    /// By pick, of the last plan. No plan follows one that has any until it is collected.
    masks: HashMap<usize, Masks>,
}

impl Guides {
    /// Makes the plan's masks, and cuts each sample's drafts at the first that its guide forbids.
    pub fn prepare(&mut self, plan: &StepPlan, drafts: &mut Vec<Vec<u32>>) {
        for init in &plan.slot_inits {
            self.by_slot.remove(&init.slot);
            self.by_slot.extend(init.guide().map(|guide| (init.slot, guide)));
        }
        for (index, pick) in plan.picks.iter().enumerate() {
            let Some(guide) = self.by_slot.get_mut(&pick.slot) else { continue };
            if plan.steps > 1 {
                // Even with no drafts, the plan must take one step and not several.
                drafts.resize(plan.picks.len(), Vec::new());
            }
            let own = drafts.get(index).map_or(&[][..], Vec::as_slice);
            let allowed = guide.allowed().map(|first| along_drafts(&**guide, first, own));
            if let Some(own) = drafts.get_mut(index) {
                own.truncate(allowed.as_ref().map_or(0, |allowed| allowed.len() - 1));
            }
            self.masks.insert(index, Masks { slot: pick.slot, allowed });
        }
    }

    pub fn bits(&self, pick: usize, depth: u32) -> Option<&[u32]> {
        self.masks.get(&pick)?.allowed.as_ref().ok()?[depth as usize].bits.as_deref()
    }

    /// Takes the output of the last plan.
    pub fn learn(&mut self, output: &mut StepOutput) {
        for (pick, Masks { slot, allowed }) in self.masks.drain() {
            let guide = self.by_slot.get_mut(&slot).expect("it made the masks");
            match allowed {
                Ok(allowed) => {
                    for (own, allowed) in output.picks[pick].iter_mut().flatten().zip(allowed) {
                        own.details.forced = allowed.forced;
                        guide.advance(own.token.id);
                    }
                }
                Err(error) => output.picks[pick] = vec![Err(error)],
            }
        }
    }
}

fn along_drafts(guide: &dyn Guide, first: Allowed, drafts: &[u32]) -> Vec<Allowed> {
    let (mut all, mut ahead) = (vec![first], None);
    for (depth, &draft) in drafts.iter().enumerate() {
        if !all[depth].has(draft) {
            break;
        }
        let ahead = ahead.get_or_insert_with(|| guide.fork());
        ahead.advance(draft);
        let Ok(next) = ahead.allowed() else { break };
        all.push(next);
    }
    all
}
