//! Draws a journal's samples as a picture of blocks over time.

use std::collections::BTreeMap;

use cfx_formats::timeline::Timeline;
use cfx_journal::Journal;
use cfx_journal::records::Sample;
use cfx_journal::sampling::Rate;

const MOST_ROWS: usize = 40;
const MOST_COLUMNS: u64 = 96;

pub fn draw(journal: Journal) -> Timeline {
    let writes = journal.header.writes.get();
    let rates = [writes, journal.header.repeats.get()].map(Rate::after);
    let mut blocks = BTreeMap::<_, Vec<_>>::new();
    for sample in journal.entries::<Sample>() {
        let (moment, repeated) = (sample.moment.get(), sample.repeated.is_set());
        // The address is set last, so a process that was killed half-way has left none.
        if sample.address.is_set() && moment < writes && rates[usize::from(repeated)].takes(moment)
        {
            let block = (sample.pid.get(), sample.address.get());
            blocks.entry(block).or_default().push((moment, repeated));
        }
    }
    let (row_count, columns) = (blocks.len().min(MOST_ROWS), writes.min(MOST_COLUMNS));
    let mut rows = vec![vec![Timeline::IDLE; columns as usize]; row_count];
    for (rank, samples) in blocks.values().enumerate() {
        let row = &mut rows[rank * row_count / blocks.len()];
        for &(moment, repeated) in samples {
            let column = u128::from(moment) * u128::from(columns) / u128::from(writes);
            let cell = &mut row[column as usize];
            let has_repeat = repeated || *cell == Timeline::REPEATED;
            *cell = if has_repeat { Timeline::REPEATED } else { Timeline::FRESH };
        }
    }
    let rows = rows.into_iter().map(String::from_iter).collect();
    Timeline { writes, blocks: blocks.len() as u64, rows }
}
