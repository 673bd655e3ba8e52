//! Whether two classes of operations take different times, in the manner of dudect.

/// From here on, chance does not explain a difference.
pub const THRESHOLD: f64 = 4.5;

/// Interruptions only add time, so the test is repeated on these shares of the fastest operations.
const CROPS: [f64; 6] = [1.0, 0.99, 0.95, 0.9, 0.75, 0.5];

/// A class of fewer has no variance to trust.
const LEAST_SAMPLES: usize = 100;

/// The largest magnitude of Welch's t over all crops. Both classes are cropped at the same time.
pub fn largest_t(times: &[f64], classes: &[bool]) -> Option<f64> {
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    let cropped_t = |share: &f64| {
        let limit = sorted[(last as f64 * share) as usize];
        let [one, other] = [false, true].map(|wanted| {
            let kept = times.iter().zip(classes).filter(|it| *it.0 <= limit && *it.1 == wanted);
            mean_and_its_variance(&Vec::from_iter(kept.map(|(time, _)| *time)))
        });
        let ((mean, variance), (other_mean, other_variance)) = (one?, other?);
        let difference = (mean - other_mean).abs();
        Some(if difference == 0.0 { 0.0 } else { difference / (variance + other_variance).sqrt() })
    };
    CROPS.iter().filter_map(cropped_t).reduce(f64::max)
}

fn mean_and_its_variance(samples: &[f64]) -> Option<(f64, f64)> {
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
    (samples.len() >= LEAST_SAMPLES).then(|| (mean, squares / (count - 1.0) / count))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn t_of(time: impl Fn(u32, bool) -> u32) -> Option<f64> {
        let classes = Vec::from_iter((0..4000).map(|number| number % 2 == 1));
        let times = (0..).zip(&classes).map(|(number, class)| f64::from(time(number / 2, *class)));
        largest_t(&Vec::from_iter(times), &classes)
    }

    #[test]
    fn t_is_the_difference_of_the_means_in_standard_errors() {
        // Means of 1 and 2, and in each class a variance of 2000 / 1999.
        let t = t_of(|pair, class| pair % 2 * 2 + u32::from(class)).unwrap();
        assert!(t >= (1999.0f64 / 2.0).sqrt() - 1e-9, "{t}");
        let samples = [0.0, 2.0].repeat(1000);
        let (mean, variance) = mean_and_its_variance(&samples).unwrap();
        assert_eq!((mean, (variance * 1999.0 * 1e6).round()), (1.0, 1e6));
    }

    #[test]
    fn cropping_finds_a_difference_that_interruptions_hide() {
        let noise = |pair: u32| pair % 7 + if pair.is_multiple_of(50) { 1_000_000 } else { 0 };
        assert!(t_of(|pair, class| noise(pair) + u32::from(class)).unwrap() > THRESHOLD);
        assert!(t_of(|pair, class| noise(pair + u32::from(class))).unwrap() < 1.0);
    }

    #[test]
    fn equal_times_differ_by_nothing_and_few_give_no_figure() {
        assert_eq!(t_of(|_, _| 5), Some(0.0));
        assert_eq!(largest_t(&[1.0, 2.0], &[false, true]), None);
        assert_eq!(largest_t(&[], &[]), None);
    }
}
