# Splits each record, and counts and sums by word.
BEGIN { FS = "\"" }
{
    amount = substr($9, 3) + 0
    count = split($6, words, " ")
    for (at = 1; at <= count; at++) {
        seen[words[at]]++
        sums[toupper(substr(words[at], 1, 2))] += amount / at
    }
    if ($6 ~ /[aeiou][aeiou]|st /)
        last = sprintf("%s %.2f", words[1], amount)
}
END {
    for (word in seen)
        squares += seen[word] ^ 2
    printf "%d %.0f %.2f %s\n", NR, squares, sums["TA"], last
}
