//! Droplet's neighbourhoods and visited set.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tunebook_core::droplet::{self, Knob, OutsideSpace, Point};

#[derive(FromPyObject)]
enum KnobArg {
    Ordered(u32),
    Tiles(Vec<Vec<u64>>),
}

fn outside(error: OutsideSpace) -> PyErr {
    PyValueError::new_err(error.to_string())
}

#[pyclass(module = "tunebook._core")]
pub struct Walk(droplet::Walk);

#[pymethods]
impl Walk {
    #[new]
    fn new(knobs: Vec<KnobArg>) -> Self {
        let convert = |knob| match knob {
            KnobArg::Ordered(len) => Knob::Ordered(len),
            KnobArg::Tiles(tilings) => Knob::Tiles(tilings),
        };
        Walk(droplet::Walk::new(knobs.into_iter().map(convert).collect()))
    }

    fn visit(&mut self, point: Point) -> PyResult<bool> {
        self.0.visit(point).map_err(outside)
    }

    fn visited_count(&self) -> usize {
        self.0.visited_count()
    }

    fn neighbours(&self, centre: Point, limit: usize, first_knob: usize) -> PyResult<Vec<Point>> {
        self.0
            .neighbours(&centre, limit, first_knob)
            .map_err(outside)
    }
}
