//! Bins of a round width.

use super::rounded;

/// About this many bins span the range.
const MOST_BINS: f64 = 32.0;

/// In bins. Without it, 0.3 would fall short of the bin that starts at 3 × 0.1.
const SLACK: f64 = 1e-9;

#[derive(Clone, Copy)]
pub struct Bins {
    start: f64,
    width: f64,
    pub count: usize,
    /// Only whole numbers are counted.
    whole: bool,
}

impl Bins {
    pub fn new([least, most]: [f64; 2], whole: bool) -> Self {
        let finest = if whole || least == most { 1.0 } else { 1e-9 * least.abs().max(most.abs()) };
        let wanted = ((most - least) / MOST_BINS).max(finest).max(1e-100);
        let decade = 10f64.powf(wanted.log10().floor());
        let round = [1.0, 2.0, 5.0].map(|digit| digit * decade).into_iter();
        let width = round.filter(|&width| width >= wanted).fold(10.0 * decade, f64::min);
        let start = if least == most { least } else { (least / width + SLACK).floor() * width };
        let count = ((most - start) / width + SLACK) as usize + 1;
        Self { start, width, count, whole: whole || least == most }
    }

    pub fn of(&self, value: f64) -> usize {
        (((value - self.start) / self.width + SLACK) as usize).min(self.count - 1)
    }

    /// The bin's least value, without the noise of float arithmetic.
    pub fn label(&self, bin: usize) -> String {
        rounded(self.start_of(bin), 12)
    }

    fn start_of(&self, bin: usize) -> f64 {
        let start = self.start + bin as f64 * self.width;
        if self.count > 1 && start.abs() < SLACK * self.width { 0.0 } else { start }
    }

    /// The bin's values, in words.
    pub fn describe(&self, bin: usize) -> String {
        let (start, end) = (self.label(bin), bin + 1);
        match self.whole {
            true if self.width == 1.0 => start,
            true => format!("{start} to {}", rounded(self.start_of(end) - 1.0, 12)),
            false => format!("{start} to under {}", self.label(end)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_on_an_edge_is_in_the_bin_that_starts_there() {
        let bins = Bins::new([0.0, 1.0], false);
        assert_eq!((bins.count, bins.of(1.0)), (21, 20));
        assert_eq!(bins.describe(bins.of(0.3)), "0.3 to under 0.35");
        let bins = Bins::new([7.0, 256.0], true);
        assert_eq!([7.0, 256.0].map(|n| bins.describe(bins.of(n))), ["0 to 9", "250 to 259"]);
        assert_eq!(Bins::new([0.0, 1.0], true).count, 2);
        assert_eq!(Bins::new([0.25, 0.25], false).describe(0), "0.25");
    }

    #[test]
    fn any_range_has_few_bins() {
        for range in [[-1e100, 1e100], [0.0, 5e-324], [1e15, 1e15 + 0.125], [-3.0, -1e-9]] {
            let bins = Bins::new(range, false);
            assert!((1..=34).contains(&bins.count), "{range:?}");
            assert_eq!(range.map(|value| bins.of(value)), [0, bins.count - 1]);
        }
    }
}
