//! Sets of integers that are known by their bounds and their common low bits.

/// Those from `least` to `most` that differ from `least` by a multiple of two to the power `fixed_bits`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub least: i128,
    pub most: i128,
    pub fixed_bits: u32,
}

impl Span {
    pub const ANY: Self = Self::between(0, u64::MAX as i128);
    const MOST_FIXED_BITS: u32 = 32;

    pub const fn between(least: i128, most: i128) -> Self {
        Self { least, most, fixed_bits: if least == most { Self::MOST_FIXED_BITS } else { 0 } }
    }

    pub const fn only(value: i128) -> Self {
        Self::between(value, value)
    }

    pub fn constant(self) -> Option<i128> {
        (self.least == self.most).then_some(self.least)
    }

    pub fn width(self) -> i128 {
        self.most - self.least
    }

    /// Whether it says more than that the value has 32 bits, or nearly so.
    pub fn is_bounded(self) -> bool {
        self.width() < 1 << 24
    }

    pub fn covers(self, other: Self) -> bool {
        self.least <= other.least && other.most <= self.most
    }

    /// The lowest bit in which a secret with these values can vary. If it seems constant, they are wrong.
    pub fn varying_from(self) -> u32 {
        if self.width() == 0 { 0 } else { self.fixed_bits }
    }

    /// How many low bits are zero in every member.
    fn zero_bits(self) -> u32 {
        self.fixed_bits.min(self.least.trailing_zeros())
    }

    /// The integers from `least` to `most` that have the low bits of this span, or all of it if none has.
    pub fn within(self, least: i128, most: i128) -> Self {
        let step = 1 << self.fixed_bits;
        let least = least + (self.least - least).rem_euclid(step);
        let most = most - (most - self.least).rem_euclid(step);
        if least <= most { Self { least, most, ..self } } else { self }
    }

    /// As a register of `size` bytes holds it.
    pub fn unsigned(self, size: usize) -> Self {
        self.wrapped(0, size)
    }

    pub fn signed(self, size: usize) -> Self {
        self.wrapped(-1 << (8 * size - 1), size)
    }

    /// Whichever of those two is the narrower.
    pub fn compact(self, size: usize) -> Self {
        std::cmp::min_by_key(self.unsigned(size), self.signed(size), |span| span.width())
    }

    fn wrapped(self, lowest: i128, size: usize) -> Self {
        let modulus = 1 << (8 * size);
        let moved = self.plus(Self::only(-(self.least - lowest).div_euclid(modulus) * modulus));
        if moved.most < lowest + modulus {
            return moved;
        }
        let fixed_bits = self.fixed_bits.min(8 * size as u32);
        Self { fixed_bits, ..self }.within(lowest, lowest + modulus - 1)
    }

    pub fn hull(self, other: Self) -> Self {
        let shared_bits = (self.least - other.least).trailing_zeros();
        Self {
            least: self.least.min(other.least),
            most: self.most.max(other.most),
            fixed_bits: self.fixed_bits.min(other.fixed_bits).min(shared_bits),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            least: self.least + other.least,
            most: self.most + other.most,
            fixed_bits: self.fixed_bits.min(other.fixed_bits),
        }
    }

    /// The result is right modulo 2⁶⁴.
    pub fn times(self, factor: i64) -> Self {
        let this = self.signed(8);
        let (one, other) = (this.least * i128::from(factor), this.most * i128::from(factor));
        let fixed_bits = (this.fixed_bits + factor.trailing_zeros()).min(Self::MOST_FIXED_BITS);
        Self { least: one.min(other), most: one.max(other), fixed_bits }.signed(8)
    }

    pub fn shifted_right(self, count: u32) -> Self {
        let fixed_bits = self.fixed_bits.saturating_sub(count);
        Self { least: self.least >> count, most: self.most >> count, fixed_bits }
    }

    /// For spans without negative members.
    pub fn and(self, other: Self) -> Self {
        let fixed_bits = self.zero_bits().max(other.zero_bits());
        Self { fixed_bits, ..Self::only(0) }.within(0, self.most.min(other.most))
    }

    /// The results of `or` and of `xor`, for spans without negative members.
    pub fn mixed(self, other: Self) -> Self {
        let fixed_bits = self.zero_bits().min(other.zero_bits());
        let all_bits = (1 << (128 - self.most.max(other.most).leading_zeros())) - 1;
        Self { fixed_bits, ..Self::only(0) }.within(0, all_bits.min(self.most + other.most))
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::Span;

    /// A span and one of its members.
    fn draw(random: &mut Rng) -> (Span, i128) {
        let fixed_bits = random.u32(..6);
        let least = i128::from(random.i64(..) >> random.u32(..64));
        let steps = random.u64(..) >> random.u32(6..64);
        let at = |step: u64| least + (i128::from(step) << fixed_bits);
        (Span { least, most: at(steps), fixed_bits }, at(random.u64(..=steps)))
    }

    #[track_caller]
    fn assert_holds(span: Span, member: i128) {
        let is_in_step = |it: i128| (it - span.least).trailing_zeros() >= span.fixed_bits;
        let holds = (span.least..=span.most).contains(&member) && is_in_step(member);
        assert!(holds && is_in_step(span.most), "{member} in {span:?}");
    }

    #[test]
    fn each_operation_keeps_the_results_of_all_members() {
        let random = &mut Rng::with_seed(1);
        for _ in 0..20_000 {
            let [(one, left), (other, right)] = [(); 2].map(|()| draw(random));
            let (size, factor) = (1 << random.u32(..4), random.i64(..) >> random.u32(..64));
            let (unused, count) = (128 - 8 * size as u32, random.u32(..64));
            let unsigned = |value: i128| ((value as u128) << unused >> unused) as i128;
            assert_holds(one.unsigned(size), unsigned(left));
            assert_holds(one.signed(size), left << unused >> unused);
            assert_holds(one.plus(other), left + right);
            assert_holds(one.hull(other), right);
            assert_holds(one.times(factor), (left as i64).wrapping_mul(factor).into());
            assert_holds(one.shifted_right(count), left >> count);
            let (one, other) = (one.unsigned(size), other.unsigned(size));
            assert_holds(one.and(other), unsigned(left & right));
            assert_holds(one.mixed(other), unsigned(left | right));
            assert_holds(one.mixed(other), unsigned(left ^ right));
        }
    }
}
