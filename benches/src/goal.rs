//! A figure that the project aims at, and how the measurement compares.

use cfx_formats::cost::Paired;

#[derive(Clone, Copy)]
pub enum Unit {
    Times,
    Percent,
    Milliseconds,
    Seconds,
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::Times => format!("{value:.2}×"),
            Self::Percent => format!("{value:.1}%"),
            Self::Milliseconds => format!("{value:.1} ms"),
            Self::Seconds => format!("{value:.1} s"),
        }
    }
}

pub struct Goal {
    what: String,
    limit: f64,
    is_floor: bool,
    unit: Unit,
    measured: Option<f64>,
    /// How many figures went into the measurement, and how many it takes.
    coverage: (usize, usize),
}

impl Goal {
    pub fn at_most(what: impl Into<String>, limit: f64, unit: Unit, measured: Option<f64>) -> Self {
        Self { what: what.into(), limit, is_floor: false, unit, measured, coverage: (1, 1) }
    }

    pub fn at_least(what: &str, limit: f64, unit: Unit, measured: Option<f64>) -> Self {
        Self { is_floor: true, ..Self::at_most(what, limit, unit, measured) }
    }

    /// For the geometric mean of named slowdowns, of which it takes `needed`.
    pub fn mean(what: &str, limit: f64, ratios: &[(String, f64)], needed: usize) -> Self {
        let mean = geometric_mean(ratios.iter().map(|it| it.1));
        Self::at_most(format!("{what}, geometric mean"), limit, Unit::Times, mean)
            .over(ratios.len(), needed)
    }

    /// For the row below [`Self::mean`].
    pub fn slowest(limit: f64, ratios: &[(String, f64)], needed: usize) -> Self {
        let worst = ratios.iter().max_by(|one, other| one.1.total_cmp(&other.1));
        let name = worst.map_or(String::new(), |(name, _)| format!(" ({name})"));
        Self::at_most(
            format!("The slowest of them{name}"),
            limit,
            Unit::Times,
            worst.map(|it| it.1),
        )
        .over(ratios.len(), needed)
    }

    pub fn over(self, counted: usize, needed: usize) -> Self {
        Self { coverage: (counted, needed), ..self }
    }

    pub fn verdict(&self) -> String {
        let (counted, needed) = self.coverage;
        let Some(measured) = self.measured else { return "not judged: no figure counts".into() };
        let margin = if self.is_floor { measured - self.limit } else { self.limit - measured };
        let shown = self.unit.show(margin.abs()).replace('%', " points");
        match margin >= 0.0 {
            _ if counted < needed => format!("not judged: {counted} of {needed} figures count"),
            true => format!("met, with {shown} to spare"),
            false => format!("**missed by {shown}**"),
        }
    }

    pub fn row(&self) -> Vec<String> {
        let bound = if self.is_floor { "at least" } else { "at most" };
        vec![
            self.what.clone(),
            format!("{bound} {}", self.unit.show(self.limit)),
            self.measured.map_or(crate::markdown::NOT_RUN.into(), |it| self.unit.show(it)),
            self.verdict(),
        ]
    }
}

pub fn median_ratio(figures: Option<Paired>) -> Option<f64> {
    Some(figures?.ratio?.median)
}

pub fn geometric_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let logarithms = Vec::from_iter(values.map(f64::ln));
    let count = logarithms.len() as f64;
    logarithms.into_iter().reduce(|sum, next| sum + next).map(|sum| (sum / count).exp())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_floor_is_missed_from_below() {
        let verdict = |measured| Goal::at_least("", 50.0, Unit::Percent, measured).verdict();
        assert_eq!(verdict(Some(42.0)), "**missed by 8.0 points**");
        assert_eq!(verdict(Some(50.0)), "met, with 0.0 points to spare");
        assert_eq!(verdict(None), "not judged: no figure counts");
    }
}
