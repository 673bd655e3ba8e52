//! What a mistyped or misplaced word was probably meant to be.

use super::Workload;

/// The tables that take keys. The first is the top of the file.
const TABLES: [&str; 12] = [
    "",
    "[masking]",
    "[secrets]",
    "[[secrets.files]]",
    "[[secrets.env]]",
    "[[files]]",
    "[[volumes]]",
    "[[exercise]]",
    "[timeouts]",
    "[guest]",
    "[rollout]",
    "[attestation]",
];

/// The similarity, from 0 to 1, that makes a word worth suggesting.
const SIMILAR: f64 = 0.75;

/// For serde's "unknown field `a`, expected one of `b`, `c`", and its "unknown variant".
pub fn for_error(error: &toml::de::Error) -> Option<String> {
    let message = error.message();
    // No other table is an enum.
    if message.starts_with("wanted exactly 1 element") {
        return Some("`ready` takes one of `port`, `socket` and `run`".into());
    }
    if message.starts_with("invalid type: map, expected a sequence") {
        return Some("this is a list of tables, each under a heading in double brackets".into());
    }
    let mut words = message.starts_with("unknown ").then(|| quoted_words(message))?;
    let written = words.next()?;
    let homes = TABLES.into_iter().filter(|table| keys_of(table).iter().any(|key| key == written));
    let homes = Vec::from_iter(homes.filter(|_| message.starts_with("unknown field")));
    let scored = words.map(|word| (strsim::jaro_winkler(&written.to_lowercase(), word), word));
    let nearest = scored.filter(|(score, _)| *score >= SIMILAR).max_by(|a, b| a.0.total_cmp(&b.0));
    let place = match homes[..] {
        [] => None,
        // Under `[env]` a secret would enter the image.
        _ if written == "env" => Some(
            "`env` belongs at the top if it is public, and under [[secrets.env]] if not".into(),
        ),
        ["", ..] => Some(format!("`{written}` belongs at the top, before the first table")),
        _ => Some(format!("`{written}` belongs under {}", homes.join(" or "))),
    };
    let hints = nearest.map(|(_, word)| format!("did you mean `{word}`?")).into_iter().chain(place);
    hints.reduce(|spelling, place| format!("{spelling} If not, {place}"))
}

fn quoted_words(message: &str) -> impl Iterator<Item = &str> {
    message.split('`').skip(1).step_by(2)
}

/// The parser lists a table's keys when it meets one that is none, so no second list has to be kept.
fn keys_of(table: &str) -> Vec<String> {
    let refusal = toml::from_str::<Workload>(&format!("{table}\n'?' = 0")).err();
    refusal.iter().flat_map(|it| quoted_words(it.message()).skip(1)).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_table_lists_its_keys() {
        for table in super::TABLES {
            assert!(super::keys_of(table).len() >= 3, "{table}");
        }
    }
}
