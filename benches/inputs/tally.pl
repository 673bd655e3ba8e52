# Matches each record, counts and sums by word, and sorts the words.
use strict;

my (%seen, %sums);
while (<>) {
    my ($note, $amount) = /"note": "([^"]*)", "amount": ([\d.]+)/ or die;
    for my $word (split ' ', $note) {
        $seen{$word}++;
        $sums{ucfirst substr $word, 0, 2} += $amount / length $word;
    }
}
my @words = sort { $seen{$b} <=> $seen{$a} or $a cmp $b } keys %seen;
print join(' ', map { "$_=$seen{$_}" } @words[0 .. 9]), "\n";
printf "%s %.2f\n", $_, $sums{$_} for sort keys %sums;
