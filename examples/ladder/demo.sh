#!/usr/bin/env bash
# Recovers a throwaway key from a constant-time ladder by watching which memory blocks repeat, then
# hardens the ladder and tries again. CFXCTL names the cfxctl to use.
set -euo pipefail
example=$(cd "$(dirname "$0")" && pwd)
cfxctl=${CFXCTL:-cfxctl}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

key_bits=256
# A guess that is independent of a uniform key gets Binomial(256, 1/2) bits right. By Hoeffding's
# inequality that strays more than 56 from 128 with probability below 2 exp(-2 * 56^2 / 256) < 1e-10.
tolerance=56

fail() {
    echo "ladder: FAILED: $*" >&2
    exit 1
}

hex() {
    basenc --base16 --wrap 0 "$1"
}

bits_right() {
    local wrong
    wrong=$({ cmp -l <(basenc --base2msbf "$work/key") <(basenc --base2msbf "$1") || true; } | wc -l)
    echo $((key_bits - wrong))
}

echo "== A conditional-swap ladder, and an observer that sees only whether a block repeats"
cc -O2 -Wall -Wextra -o "$work/ladder" "$example/ladder.c"
cc -O2 -Wall -Wextra -o "$work/observer" "$example/observer.c" -lsodium
head -c $((key_bits / 8)) /dev/urandom >"$work/analysis-key"
head -c $((key_bits / 8)) /dev/urandom >"$work/key"

"$cfxctl" harden --out "$work/hardened" --secret-file "$work/analysis-key" \
    -- "$work/ladder" "$work/analysis-key" </dev/null

original_result=$("$work/observer" "$work/original-guess" "$work/ladder" "$work/key")
hardened_result=$("$work/observer" "$work/hardened-guess" "$work/hardened/bin/ladder" "$work/key")
original=$(bits_right "$work/original-guess")
hardened=$(bits_right "$work/hardened-guess")

cat <<REPORT

The observer is simulated: a keyed hash of the ladder's memory stands in for SEV-SNP ciphertext.
  key               $(hex "$work/key")
  guess, original   $(hex "$work/original-guess")  $original of $key_bits bits right
  guess, hardened   $(hex "$work/hardened-guess")  $hardened of $key_bits bits right
  chance gets $((key_bits / 2)) bits right, give or take at most $tolerance
REPORT

[ "$original_result" = "$hardened_result" ] || fail "the hardened ladder computes another result"
((original == key_bits)) || fail "the observer did not recover the key from the original"
deviation=$((hardened - key_bits / 2))
((${deviation#-} <= tolerance)) || fail "the observer beats chance against the hardened ladder"
echo "Both computed $original_result. The original gave away its whole key; the hardened build, nothing."
