//! Copies records into a file, byte for byte but for a MetaSchedule record's workload number.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::mpsc::sync_channel;
use std::thread;

use foldhash::HashMap;

use crate::error::{Error, Watch};
use crate::json::Cursor;
use crate::log::Log;
use crate::progress::Progress;
use crate::streams::{Compression, Sink};

/// Each module's line in the new workload file.
pub type Numbers = std::collections::HashMap<u32, u32>;

const ROWS_PER_CHUNK: usize = 512;
const CHUNKS_PER_SYNC: usize = 16;

/// Writes `lines`, then `rows`.
pub fn write(
    log: &Log,
    (path, compression): (&Path, Option<Compression>),
    lines: &[&[u8]],
    rows: &[u32],
    numbers: &Numbers,
    watch: Watch<'_>,
) -> Result<(), Error> {
    let failed = |error| Error::Io(path.into(), error);
    let mut sink = Sink::create(path, compression).map_err(failed)?;
    let file = sink.file().try_clone().map_err(failed)?;
    let mut out = BufWriter::with_capacity(64 << 10, sink.writer());
    for line in lines {
        out.write_all(line)
            .and_then(|()| out.write_all(b"\n"))
            .map_err(failed)?;
    }
    let progress = Progress::new(watch);
    let chunks = || {
        rows.chunks(ROWS_PER_CHUNK)
            .map(|chunk| lines_of(log, chunk, numbers))
    };
    thread::scope(|scope| {
        // The caller will wait for the disk, so the disk starts while the rest is being written.
        let (ask_for_sync, asked) = sync_channel(1);
        let sync = move || asked.iter().try_for_each(|()| file.sync_data());
        let is_large = rows.len() > ROWS_PER_CHUNK * CHUNKS_PER_SYNC;
        let syncer = is_large.then(|| thread::Builder::new().spawn_scoped(scope, sync));
        let mut put = |(number, chunk): (usize, Result<Vec<u8>, Error>)| {
            out.write_all(&chunk?).map_err(failed)?;
            if number % CHUNKS_PER_SYNC == 0 {
                let _ = ask_for_sync.try_send(());
            }
            progress.advance(0).then_some(()).ok_or(Error::Stopped)
        };
        // Fetching rows from their files takes as long as writing them, so another thread does it.
        let (sender, fetched) = sync_channel(4);
        let fetch = move || chunks().try_for_each(|chunk| sender.send(chunk).ok());
        if rows.len() > ROWS_PER_CHUNK && thread::Builder::new().spawn_scoped(scope, fetch).is_ok()
        {
            fetched.into_iter().enumerate().try_for_each(&mut put)?;
        } else {
            chunks().enumerate().try_for_each(&mut put)?;
        }
        drop(ask_for_sync);
        // The system reports a failed write to the disk only once, so it must not be dropped here.
        match syncer.and_then(Result::ok).map(|syncer| syncer.join()) {
            Some(Ok(synced)) => synced.map_err(failed),
            Some(Err(panic)) => std::panic::resume_unwind(panic),
            None => Ok(()),
        }
    })?;
    out.into_inner()
        .map_err(|error| failed(error.into_error()))?;
    sink.finish().map_err(failed)
}

fn lines_of(log: &Log, rows: &[u32], numbers: &Numbers) -> Result<Vec<u8>, Error> {
    let (mut texts, mut out) = (log.texts(), Vec::with_capacity(rows.len() << 10));
    for &row in rows {
        let row = &log.store.rows[row as usize];
        let text = texts.get(row)?;
        let module = log.catalog.tasks[row.task as usize].module;
        match module.and_then(|module| numbers.get(&module)) {
            Some(number) => {
                let mut cursor = Cursor::new(text);
                cursor.eat(b'[');
                let old_length = cursor.atom("a number").map_or(0, <[u8]>::len);
                out.extend_from_slice(&text[..cursor.at - old_length]);
                out.extend_from_slice(number.to_string().as_bytes());
                out.extend_from_slice(&text[cursor.at..]);
            }
            None => out.extend_from_slice(text),
        }
        out.push(b'\n');
    }
    Ok(out)
}

/// The rows that do not repeat an earlier row.
pub fn distinct_rows(log: &Log, watch: Watch<'_>) -> Result<Vec<u32>, Error> {
    let rows = &log.store.rows;
    let (mut earlier_texts, mut texts, progress) = (log.texts(), log.texts(), Progress::new(watch));
    let mut seen = HashMap::default();
    let mut distinct = Vec::new();
    for (position, row) in (0u32..).zip(rows) {
        let earlier = *seen.entry((row.task, row.hash())).or_insert(position);
        let body = crate::line::body;
        if earlier == position
            || body(earlier_texts.get(&rows[earlier as usize])?) != body(texts.get(row)?)
        {
            distinct.push(position);
        }
        if position % 1024 == 0 && !progress.advance(0) {
            return Err(Error::Stopped);
        }
    }
    Ok(distinct)
}
