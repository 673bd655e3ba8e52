//! Bytes as people pass them around: binary, hex or PEM, through any editor or shell.

/// Far more than any report, chain or revocation list takes.
pub const MOST_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is empty")]
    Empty,
    #[error("it is larger than {} MiB", MOST_BYTES >> 20)]
    TooLarge,
    #[error("its PEM is damaged: {0}")]
    Pem(#[from] pem::PemError),
    #[error("a PEM block has no END line")]
    UnfinishedPem,
    #[error("it is not hex: {0}")]
    Hex(#[from] hex::FromHexError),
    #[error("it has {found} hex digits, and should have {expected}")]
    Digits { found: usize, expected: usize },
}

/// The bytes that `input` stands for. PEM blocks are joined, so a chain becomes concatenated DER.
///
/// Binary input keeps any trailing newline: only its own format knows where it ends.
pub fn decode(input: &[u8]) -> Result<Vec<u8>, Error> {
    if input.len() as u64 > MOST_BYTES {
        return Err(Error::TooLarge);
    }
    let input = without_byte_order_mark(input);
    // A report has control bytes in its version, and DER in its first tags. So neither passes for
    // text, whatever a guest has put into the report's data.
    let is_text = input.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    if !is_text {
        return Ok(input);
    }
    let text = String::from_utf8_lossy(&input);
    match text.matches("-----BEGIN ").count() {
        0 if text.trim().is_empty() => Err(Error::Empty),
        0 => Ok(hex::decode(hex_digits(&text))?),
        begun => {
            let blocks = pem::parse_many(text.as_bytes())?;
            if blocks.len() < begun {
                return Err(Error::UnfinishedPem);
            }
            Ok(blocks.into_iter().flat_map(pem::Pem::into_contents).collect())
        }
    }
}

/// A value of a fixed size, such as a measurement.
pub fn hex_array<const N: usize>(text: &str) -> Result<[u8; N], Error> {
    let (digits, mut bytes) = (hex_digits(text), [0; N]);
    match hex::decode_to_slice(&digits, &mut bytes) {
        Ok(()) => Ok(bytes),
        Err(cause @ hex::FromHexError::InvalidHexCharacter { .. }) => Err(cause.into()),
        Err(_) => Err(Error::Digits { found: digits.chars().count(), expected: 2 * N }),
    }
}

fn hex_digits(text: &str) -> String {
    let words = text.split(|it: char| it.is_whitespace() || matches!(it, ':' | '\u{feff}'));
    words.map(|word| word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word)).collect()
}

/// Windows PowerShell redirects text as UTF-16.
fn without_byte_order_mark(input: &[u8]) -> Vec<u8> {
    let from_utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units).into_bytes()
    };
    match input {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => rest.to_vec(),
    }
}
