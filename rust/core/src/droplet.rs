//! Droplet's neighbourhoods and its visited set.
//!
//! A point holds one index per knob and is never folded into a single number, so a space may have
//! any size.

use std::collections::HashSet;

/// One index per knob.
pub type Point = Vec<u32>;

/// The values of one knob, as far as they decide what is next to what.
#[derive(Debug, Clone)]
pub enum Knob {
    /// This many values in order. A step goes one place either way and never wraps.
    Ordered(u32),
    /// Tilings with one product. A step moves one prime factor from one level to another.
    Tiles(Vec<Vec<u64>>),
}

impl Knob {
    fn len(&self) -> usize {
        match self {
            Knob::Ordered(len) => *len as usize,
            Knob::Tiles(tilings) => tilings.len(),
        }
    }

    /// Returns `(stride, index)` for each value that lies in a straight line from value `from`.
    fn reach(&self, from: u32) -> Vec<(u32, u32)> {
        match self {
            Knob::Ordered(len) => (0..*len)
                .rev()
                .filter(|&to| to != from)
                .map(|to| (to.abs_diff(from), to))
                .collect(),
            Knob::Tiles(tilings) => (0..)
                .zip(tilings)
                .filter_map(|(to, other)| Some((tile_stride(&tilings[from as usize], other)?, to)))
                .collect(),
        }
    }
}

/// Returns how many prime factors move, if `to` is `from` with factors moved between two levels.
fn tile_stride(from: &[u64], to: &[u64]) -> Option<u32> {
    let mut changed = from.iter().zip(to).filter(|(a, b)| a != b);
    let (&old, &new) = changed.next()?;
    let (small, large) = (old.min(new), old.max(new));
    (changed.count() == 1 && small > 0 && large % small == 0).then(|| prime_count(large / small))
}

fn prime_count(mut n: u64) -> u32 {
    let (mut count, mut prime) = (0, 2);
    while prime <= n / prime {
        if n.is_multiple_of(prime) {
            n /= prime;
            count += 1;
        } else {
            prime += 1;
        }
    }
    count + u32::from(n > 1)
}

/// A point that does not belong to the space.
#[derive(Debug, PartialEq, Eq)]
pub struct OutsideSpace(pub Point);

impl std::fmt::Display for OutsideSpace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the indices {:?} are not a point of this space", self.0)
    }
}

impl std::error::Error for OutsideSpace {}

/// A space, and the points of it that have been handed out.
#[derive(Debug)]
pub struct Walk {
    knobs: Vec<Knob>,
    visited: HashSet<Point>,
}

impl Walk {
    pub fn new(knobs: Vec<Knob>) -> Self {
        let visited = HashSet::new();
        Walk { knobs, visited }
    }

    fn check(&self, point: &[u32]) -> Result<(), OutsideSpace> {
        let inside = |(&index, knob): (&u32, &Knob)| (index as usize) < knob.len();
        if point.len() == self.knobs.len() && point.iter().zip(&self.knobs).all(inside) {
            Ok(())
        } else {
            Err(OutsideSpace(point.to_vec()))
        }
    }

    /// Marks `point` as visited, and returns whether it was new.
    pub fn visit(&mut self, point: Point) -> Result<bool, OutsideSpace> {
        self.check(&point)?;
        Ok(self.visited.insert(point))
    }

    pub fn visited_count(&self) -> usize {
        self.visited.len()
    }

    /// Returns up to `limit` unvisited points that differ from `centre` in one knob.
    ///
    /// Nearer ones come first, so the stride grows only while there is room (speculation). Within a
    /// stride the knobs take turns, beginning with `first_knob`, so that a small batch starves none.
    pub fn neighbours(
        &self,
        centre: &[u32],
        limit: usize,
        first_knob: usize,
    ) -> Result<Vec<Point>, OutsideSpace> {
        self.check(centre)?;
        let count = self.knobs.len();
        let (mut moves, mut probe) = (Vec::new(), centre.to_vec());
        for place in 0..count {
            let knob = (first_knob % count + place) % count;
            let mut reach = self.knobs[knob].reach(centre[knob]);
            reach.sort_by_key(|&(stride, _)| stride);
            for ring in reach.chunk_by(|a, b| a.0 == b.0) {
                for (turn, &(stride, index)) in ring.iter().enumerate() {
                    probe[knob] = index;
                    if !self.visited.contains(&probe) {
                        moves.push((stride, turn, place, knob, index));
                    }
                }
            }
            probe[knob] = centre[knob];
        }
        moves.sort_unstable();
        let moved = |&(.., knob, index): &(u32, usize, usize, usize, u32)| {
            let mut point = centre.to_vec();
            point[knob] = index;
            point
        };
        Ok(moves.iter().take(limit).map(moved).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_go_both_ways_and_do_not_wrap() {
        let walk = Walk::new(vec![Knob::Ordered(4)]);
        assert_eq!(walk.neighbours(&[1], 9, 0).unwrap(), [[2], [0], [3]]);
        assert_eq!(walk.neighbours(&[3], 1, 0).unwrap(), [[2]]);
    }

    #[test]
    fn knobs_take_turns() {
        let walk = Walk::new(vec![Knob::Ordered(3); 3]);
        let found = walk.neighbours(&[1, 1, 1], 3, 2).unwrap();
        assert_eq!(found, [[1, 1, 2], [2, 1, 1], [1, 2, 1]]);
    }

    #[test]
    fn a_tile_step_moves_one_prime() {
        let tilings = [[12, 1], [6, 2], [4, 3], [3, 4], [2, 6], [1, 12]];
        let walk = Walk::new(vec![Knob::Tiles(tilings.map(Vec::from).to_vec())]);
        // From 6x2, 4x3 is out of line: it takes a 2 one way and a 3 the other.
        assert_eq!(walk.neighbours(&[1], 9, 0).unwrap(), [[0], [3], [4], [5]]);
    }

    #[test]
    fn a_space_may_exceed_64_bits() {
        let mut walk = Walk::new(vec![Knob::Ordered(16); 40]);
        let centre = vec![15; 40];
        let first = walk.neighbours(&centre, 1, 39).unwrap().remove(0);
        assert_eq!(walk.visit(first.clone()), Ok(true));
        assert_eq!(walk.visit(first.clone()), Ok(false));
        assert!(!walk.neighbours(&centre, 999, 0).unwrap().contains(&first));
    }

    #[test]
    fn foreign_points_are_refused() {
        let mut walk = Walk::new(vec![Knob::Ordered(2)]);
        assert_eq!(walk.visit(vec![2]), Err(OutsideSpace(vec![2])));
        assert!(walk.neighbours(&[0, 0], 1, 0).is_err());
    }
}
