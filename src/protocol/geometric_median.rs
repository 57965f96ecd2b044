//! The geometric median: the point that minimizes the sum of Euclidean distances to a set of points.

use nalgebra::DVector;

const MAX_ITERATIONS: usize = 1000;
/// The convergence threshold of the slope. The step length is unsuitable, because it is also small near
/// a data point that is not the median.
const SLOPE_TOLERANCE: f64 = 1e-5;
/// An iterate closer than this to a data point is treated as equal to it.
const COINCIDENCE_EPSILON: f64 = 1e-9;

/// Weiszfeld's algorithm, started at the mean, with Vardi and Zhang's modification at data points.
/// `points` must be finite and of equal dimension. The result is bit-identical for any order of `points`,
/// and empty if there are none.
pub fn compute_geometric_median(points: &[Vec<f64>]) -> Vec<f64> {
    let mut points: Vec<_> = points.iter().map(|point| DVector::from_column_slice(point)).collect();
    points.sort_by_cached_key(|point| Vec::from_iter(point.iter().map(|value| value.to_bits())));
    if points.is_empty() {
        return Vec::new();
    }
    // The iteration approaches an optimal data point only asymptotically, but ties need the exact value.
    let is_optimal =
        |point: &&DVector<f64>| DescentDirection::from_points(point, &points).slope < -SLOPE_TOLERANCE;
    if let Some(point) = points.iter().find(is_optimal) {
        return point.as_slice().to_vec();
    }
    let mut median = points.iter().sum::<DVector<f64>>() / points.len() as f64;
    for _ in 0..MAX_ITERATIONS {
        let descent = DescentDirection::from_points(&median, &points);
        if descent.slope <= SLOPE_TOLERANCE {
            break;
        }
        median += descent.direction.normalize() * (descent.slope / descent.inverse_distance_sum);
    }
    median.as_slice().to_vec()
}

/// The steepest descent of the sum of distances at one position.
struct DescentDirection {
    /// The sum of the unit vectors towards all non-coincident points.
    direction: DVector<f64>,
    /// The rate of decrease along `direction`: its norm minus the number of coincident points.
    slope: f64,
    /// Summed over the non-coincident points.
    inverse_distance_sum: f64,
}

impl DescentDirection {
    fn from_points(position: &DVector<f64>, points: &[DVector<f64>]) -> Self {
        let mut direction = DVector::zeros(position.len());
        let (mut inverse_distance_sum, mut coincident_count) = (0.0, 0.0);
        for offset in points.iter().map(|point| point - position) {
            let distance = offset.norm();
            if distance < COINCIDENCE_EPSILON {
                coincident_count += 1.0;
            } else {
                direction += offset / distance;
                inverse_distance_sum += 1.0 / distance;
            }
        }
        Self { slope: direction.norm() - coincident_count, direction, inverse_distance_sum }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::Seed;

    fn compute_distance(left: &[f64], right: &[f64]) -> f64 {
        left.iter().zip(right).map(|(left, right)| (left - right).powi(2)).sum::<f64>().sqrt()
    }

    /// Points with integer coordinates in `0..bound`.
    fn sample_points(seed: Seed, point_count: usize, dimension: usize, bound: usize) -> Vec<Vec<f64>> {
        let sample_point =
            |seed: Seed| (0..dimension).map(|axis| seed.at(axis).below(bound) as f64).collect();
        (0..point_count).map(|index| sample_point(seed.at(index))).collect()
    }

    /// 300 seeds, each with a set of 1 to 9 points in 1 to 5 dimensions.
    fn sample_cases() -> impl Iterator<Item = (Seed, Vec<Vec<f64>>)> {
        (0..300).map(|case| {
            let seed = Seed::new(0).at(case);
            (seed, sample_points(seed, 1 + seed.below(9), 1 + case % 5, [2, 3, 21][case % 3]))
        })
    }

    fn compute_median<const N: usize>(points: &[[f64; N]]) -> Vec<f64> {
        compute_geometric_median(&Vec::from_iter(points.iter().map(|point| point.to_vec())))
    }

    #[test]
    fn geometric_median_matches_closed_form_values() {
        assert!(compute_geometric_median(&[]).is_empty());
        assert_eq!(compute_median(&[[3.0, 4.0]; 3]), [3.0, 4.0]);
        assert_eq!(compute_median(&[[0.0, 0.0], [20.0, 10.0]]), [10.0, 5.0]);
        assert_eq!(compute_median(&[[1.0], [2.0], [20.0]]), [2.0]);
        // Each side of the triangle subtends 120 degrees at the Fermat point.
        let fermat_point = compute_median(&[[-1.0, 0.0], [1.0, 0.0], [0.0, 5.0]]);
        assert!(compute_distance(&fermat_point, &[0.0, 3_f64.sqrt().recip()]) < 1e-4, "{fermat_point:?}");
    }

    #[test]
    fn iteration_escapes_non_optimal_data_point() {
        // The mean is the first point. At the median, the two off-axis unit vectors sum to length 1.
        let median = compute_median(&[[0.0, 0.0], [-9.0, 0.0], [3.0, 1.0], [3.0, -1.0], [3.0, 0.0]]);
        assert!(compute_distance(&median, &[3.0 - 3_f64.sqrt().recip(), 0.0]) < 1e-4, "{median:?}");
    }

    #[test]
    fn geometric_median_minimizes_total_distance() {
        for (seed, points) in sample_cases() {
            let median = compute_geometric_median(&points);
            let compute_cost =
                |position: &[f64]| points.iter().map(|point| compute_distance(point, position)).sum::<f64>();
            let offsets = sample_points(seed.with("moves"), 40, median.len(), 21);
            let perturbed = offsets.into_iter().zip(0..).map(|(offset, index)| {
                let scale = 0.1_f64.powi(1 + index % 4);
                median.iter().zip(offset).map(|(value, offset)| value + (offset - 10.0) * scale).collect()
            });
            for candidate in perturbed.chain(points.clone()) {
                assert!(
                    compute_cost(&median) <= compute_cost(&candidate) + 1e-3,
                    "{candidate:?} is better than {median:?} for {points:?}"
                );
            }
        }
    }

    #[test]
    fn geometric_median_is_independent_of_point_order() {
        for (_, mut points) in sample_cases() {
            let median = compute_geometric_median(&points);
            points.reverse();
            assert_eq!(compute_geometric_median(&points), median);
        }
    }

    #[test]
    fn breakdown_point_is_one_half() {
        for point_count in 3..=12 {
            let (seed, outlier) = (Seed::new(1).at(point_count), vec![1e6; 5]);
            let compute_with_outliers = |outlier_count: usize| {
                let inliers = sample_points(seed, point_count - outlier_count, 5, 21);
                compute_geometric_median(&[inliers, vec![outlier.clone(); outlier_count]].concat())
            };
            // With h inliers within r of a centre and f outliers, the median is within 2hr / (h - f).
            let (minority, radius) = ((point_count - 1) / 2, compute_distance(&[10.0; 5], &[0.0; 5]));
            let bound = 2.0 * (point_count - minority) as f64 * radius / (point_count - 2 * minority) as f64;
            let distance = compute_distance(&compute_with_outliers(minority), &[10.0; 5]);
            assert!(distance <= bound, "{point_count} points");
            assert_eq!(compute_with_outliers(point_count / 2 + 1), outlier);
        }
    }
}
