// Where each line has its extreme. NaN beats every number, and among equals the first wins.

struct Best {
  HELD value;
  Long position;
  static INLINE Best none() { return {WORST, 1ll << 62}; }
  INLINE bool beats(Best other) const {
    return value BEATS other.value || (value != value && other.value == other.value);
  }
  INLINE Best then(Best next) const {
    return next.beats(*this) || (!beats(next) && next.position < position) ? next : *this;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
opsreg_search(const ITEM* x, Long* y, Best* shares, const Lines lines, const bool is_last) {
  const Team<Best> team(lines);
  const auto share = [&](Long i) -> Best& { return shares[i * lines.count + team.line]; };
  const bool joins_shares = is_last && lines.shares > 1;
  Best own = Best::none();
  if (team.exists && !joins_shares)
    _Pragma("unroll 4") for (Long i = team.first + team.rank; i < team.end; i += team.size)
      own = own.then({(HELD)x[team.origin + i * team.step], i});
  const Best best = joins_shares ? team.total(lines.shares, share)
                                 : team.total(team.size, [&](Long) { return own; });
  if (!team.exists || team.rank) return;
  if (is_last) y[team.line] = lines.is_reversed ? lines.length - 1 - best.position : best.position;
  else share(blockIdx.y) = best;
}
