//! Hands rows to a Python function as they are read, so that a log of any size takes no memory.

use pyo3::prelude::*;
use tunebook_core::log::Log;

use crate::errors::convert;
use crate::rows;

pub struct Drain {
    receiver: Py<PyAny>,
    /// The text of each target so far.
    targets: Vec<String>,
}

impl Drain {
    pub fn new(receiver: Py<PyAny>) -> Self {
        Self {
            receiver,
            targets: Vec::new(),
        }
    }

    pub fn take_rows(&mut self, log: &mut Log) -> PyResult<()> {
        let taken = std::mem::take(&mut log.store.rows);
        if taken.is_empty() {
            return Ok(());
        }
        let new_targets = &log.catalog.targets[self.targets.len()..];
        self.targets
            .extend(new_targets.iter().map(|target| target.text()));
        Python::attach(|py| {
            let (mut named, mut failed, mut texts) = (Vec::new(), Vec::new(), log.texts());
            for (position, row) in taken.iter().enumerate() {
                let task = log.catalog.tasks[row.task as usize];
                named.push(rows::row(
                    py,
                    log,
                    row,
                    &self.targets[task.target as usize],
                )?);
                if let Some(module) = task.module.filter(|_| !row.outcome.is_ok()) {
                    let identity = &log.catalog.modules[module as usize].module.identity;
                    let text = texts.get(row).map_err(convert)?;
                    failed.push(rows::FAILED_RECORD.make(py, (position, identity, text))?);
                }
            }
            self.receiver.call1(py, (named, failed)).map(drop)
        })
    }
}
