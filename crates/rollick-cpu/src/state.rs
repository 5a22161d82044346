//! Where the parts of a sample's recurrent state lie, as pages of one size.
//!
//! A layer's first pages hold the convolution's last inputs, for some groups of sixteen channels
//! each. Then each page is a strip: sixteen columns of a value head's matrix, a vector for each row.

use std::ops::Range;

use rollick_model::ModelConfig;

use crate::simd::LANES;

#[derive(Clone, Copy)]
pub(crate) struct StateLayout {
    /// In vectors.
    pub page: usize,
    pub conv_pages: usize,
    pub strips_per_head: usize,
    layers: usize,
    groups: usize,
    groups_per_page: usize,
    pages_per_layer: usize,
}

impl StateLayout {
    pub fn new(config: &ModelConfig) -> Option<Self> {
        let spec = config.delta_net_layers().next()?;
        let (history, groups) = ((spec.taps - 1).max(1), spec.channels().div_ceil(LANES));
        let page = spec.key_dim.max(history);
        let (groups_per_page, strips_per_head) = (page / history, spec.value_dim.div_ceil(LANES));
        let conv_pages = groups.div_ceil(groups_per_page);
        let pages_per_layer = conv_pages + spec.value_heads * strips_per_head;
        let layers = config.delta_net_layers().count();
        Some(Self {
            page,
            conv_pages,
            strips_per_head,
            layers,
            groups,
            groups_per_page,
            pages_per_layer,
        })
    }

    pub fn pages(&self) -> usize {
        self.layers * self.pages_per_layer
    }

    /// The page, and the groups of channels in it.
    pub fn conv(&self, layer: usize, index: usize) -> (usize, Range<usize>) {
        let first = index * self.groups_per_page;
        (layer * self.pages_per_layer + index, first..self.groups.min(first + self.groups_per_page))
    }

    pub fn strip(&self, layer: usize, head: usize, strip: usize) -> usize {
        layer * self.pages_per_layer + self.conv_pages + head * self.strips_per_head + strip
    }
}
