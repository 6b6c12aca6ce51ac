//! Every routine of the library. A row stands for one routine of each of its types.
//!
//! `T` is the element type. In a body, `CALL` is the routine's name and `CTX` its context.

use crate::types::*;

pub struct Row {
    /// The declaration, without the prefix and the type's name.
    pub signature: String,
    /// The Rust that implements it.
    pub body: String,
    /// Lists of types; none for a single routine, whose signature then has its whole name.
    pub types: Vec<Types>,
    pub prefix: &'static str,
    /// Whether there is a `shmem_ctx_` form too.
    pub context: bool,
    /// For the C11 generic form: the place of the argument that selects the type.
    pub selector: Option<usize>,
}

fn row(types: &[Types], signature: &str, body: &str) -> Row {
    let signature = signature.into();
    let body = body.into();
    let types = types.into();
    Row { signature, body, types, prefix: "shmem", context: false, selector: None }
}

impl Row {
    fn generic(self, selector: usize) -> Self {
        Self { selector: Some(selector), ..self }
    }

    /// As RMA and atomics are: generic on the first argument, with an optional context before it.
    fn remote(self) -> Self {
        Self { context: true, ..self.generic(0) }
    }
}

pub fn sections() -> [(&'static str, Vec<Row>); 8] {
    [
        ("Set-up, memory, teams, contexts, ordering and locks", singles(UNTYPED)),
        ("Puts and gets", rma()),
        ("Atomics", atomics()),
        ("Waits and tests", waits()),
        ("Collectives", collectives()),
        ("Deprecated", singles(DEPRECATED)),
        ("Deprecated typed routines", deprecated()),
        ("Extensions", extensions()),
    ]
}

fn singles(rows: &[(&str, &str)]) -> Vec<Row> {
    rows.iter().map(|(signature, body)| row(&[], signature, body)).collect()
}

#[rustfmt::skip]
const UNTYPED: &[(&str, &str)] = &[
    ("void shmem_init(void)", "life::init(CALL)"),
    ("int shmem_init_thread(int requested, int *provided)", "life::init_thread(CALL, requested, provided)"),
    ("void shmem_query_thread(int *provided)", "life::query_thread(provided)"),
    ("void shmem_query_initialized(int *initialized)", "life::query_initialized(initialized)"),
    ("void shmem_finalize(void)", "life::finalize(CALL)"),
    ("void shmem_global_exit(int status)", "ending::global_exit(status)"),
    ("int shmem_my_pe(void)", "life::my_pe()"),
    ("int shmem_n_pes(void)", "life::n_pes()"),
    ("int shmem_pe_accessible(int pe)", "life::pe_accessible(pe)"),
    ("void shmem_info_get_version(int *major, int *minor)", "life::version(major, minor)"),
    ("void shmem_info_get_name(char *name)", "life::name(name)"),
    ("void shmem_pcontrol(int level, ...)", "_ = level"),

    ("int shmem_addr_accessible(const void *addr, int pe)", "memory::is_accessible(CALL, addr, pe)"),
    ("void *shmem_ptr(const void *dest, int pe)", "memory::pointer(CALL, dest, pe)"),
    ("void *shmem_team_ptr(shmem_team_t team, const void *dest, int pe)", "memory::team_pointer(CALL, team, dest, pe)"),
    ("void *shmem_malloc(size_t size)", "memory::allocate(CALL, 1, size)"),
    ("void *shmem_malloc_with_hints(size_t size, long hints)", "_ = hints; memory::allocate(CALL, 1, size)"),
    ("void *shmem_align(size_t alignment, size_t size)", "memory::allocate(CALL, alignment, size)"),
    ("void *shmem_calloc(size_t count, size_t size)", "memory::allocate_zeroed(CALL, count, size)"),
    ("void *shmem_realloc(void *ptr, size_t size)", "memory::resize(CALL, ptr, size)"),
    ("void shmem_free(void *ptr)", "memory::free(CALL, ptr)"),

    ("int shmem_team_my_pe(shmem_team_t team)", "teams::my_pe(CALL, team)"),
    ("int shmem_team_n_pes(shmem_team_t team)", "teams::n_pes(CALL, team)"),
    ("int shmem_team_get_config(shmem_team_t team, long config_mask, shmem_team_config_t *config)",
        "teams::get_config(CALL, team, config_mask, config)"),
    ("int shmem_team_translate_pe(shmem_team_t src_team, int src_pe, shmem_team_t dest_team)",
        "teams::translate(CALL, src_team, src_pe, dest_team)"),
    ("int shmem_team_split_strided(shmem_team_t parent_team, int start, int stride, int size, \
        const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team)",
        "teams::split_strided(CALL, parent_team, [start, stride, size], (config, config_mask, new_team))"),
    ("int shmem_team_split_2d(shmem_team_t parent_team, int xrange, \
        const shmem_team_config_t *xaxis_config, long xaxis_mask, shmem_team_t *xaxis_team, \
        const shmem_team_config_t *yaxis_config, long yaxis_mask, shmem_team_t *yaxis_team)",
        "teams::split_2d(CALL, parent_team, xrange, (xaxis_config, xaxis_mask, xaxis_team), \
            (yaxis_config, yaxis_mask, yaxis_team))"),
    ("void shmem_team_destroy(shmem_team_t team)", "teams::destroy(CALL, team)"),

    ("int shmem_ctx_create(long options, shmem_ctx_t *ctx)", "contexts::create(CALL, TeamHandle::WORLD, options, ctx)"),
    ("int shmem_team_create_ctx(shmem_team_t team, long options, shmem_ctx_t *ctx)", "contexts::create(CALL, team, options, ctx)"),
    ("void shmem_ctx_destroy(shmem_ctx_t ctx)", "contexts::destroy(CALL, ctx)"),
    ("int shmem_ctx_get_team(shmem_ctx_t ctx, shmem_team_t *team)", "contexts::team_of(ctx, team)"),
    ("void shmem_fence(void)", "contexts::fence(CALL, CTX)"),
    ("void shmem_ctx_fence(shmem_ctx_t ctx)", "contexts::fence(CALL, ctx)"),
    ("void shmem_quiet(void)", "contexts::quiet(CALL, CTX)"),
    ("void shmem_ctx_quiet(shmem_ctx_t ctx)", "contexts::quiet(CALL, ctx)"),
    ("void shmem_pe_quiet(const int *target_pes, size_t npes)", "contexts::quiet_members(CALL, CTX, target_pes, npes)"),
    ("void shmem_ctx_pe_quiet(shmem_ctx_t ctx, const int *target_pes, size_t npes)",
        "contexts::quiet_members(CALL, ctx, target_pes, npes)"),
    // A session only gives hints, and changes neither completion nor order.
    ("void shmem_ctx_session_start(shmem_ctx_t ctx, long options, const shmem_ctx_session_config_t *config, long config_mask)",
        "_ = (ctx, options, config, config_mask)"),
    ("void shmem_ctx_session_stop(shmem_ctx_t ctx)", "_ = ctx"),

    ("void shmem_barrier_all(void)", "collectives::barrier(CALL, TeamHandle::WORLD);"),
    ("void shmem_sync_all(void)", "collectives::sync(CALL, TeamHandle::WORLD);"),
    ("int shmem_team_sync(shmem_team_t team)", "collectives::sync(CALL, team)"),
    ("void shmem_signal_add(uint64_t *sig_addr, uint64_t signal, int pe)", "atomics::apply(CALL, CTX, sig_addr, Add(signal), pe)"),
    ("void shmem_ctx_signal_add(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe)",
        "atomics::apply(CALL, ctx, sig_addr, Add(signal), pe)"),
    ("void shmem_signal_set(uint64_t *sig_addr, uint64_t signal, int pe)", "atomics::apply(CALL, CTX, sig_addr, Swap(signal), pe)"),
    ("void shmem_ctx_signal_set(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe)",
        "atomics::apply(CALL, ctx, sig_addr, Swap(signal), pe)"),
    ("uint64_t shmem_signal_fetch(const uint64_t *sig_addr)", "waits::fetch_signal(CALL, sig_addr)"),
    ("uint64_t shmem_signal_wait_until(uint64_t *sig_addr, int cmp, uint64_t cmp_value)",
        "waits::wait_until(CALL, sig_addr, cmp, cmp_value)"),
    ("void shmem_set_lock(long *lock)", "atomics::set_lock(CALL, lock)"),
    ("int shmem_test_lock(long *lock)", "atomics::test_lock(CALL, lock)"),
    ("void shmem_clear_lock(long *lock)", "atomics::clear_lock(CALL, lock)"),
];

#[rustfmt::skip]
const DEPRECATED: &[(&str, &str)] = &[
    ("void start_pes(int npes)", "_ = npes; life::start_pes(CALL)"),
    ("int _my_pe(void)", "life::my_pe()"),
    ("int _num_pes(void)", "life::n_pes()"),
    ("void *shmalloc(size_t size)", "memory::allocate(CALL, 1, size)"),
    ("void *shmemalign(size_t alignment, size_t size)", "memory::allocate(CALL, alignment, size)"),
    ("void *shrealloc(void *ptr, size_t size)", "memory::resize(CALL, ptr, size)"),
    ("void shfree(void *ptr)", "memory::free(CALL, ptr)"),
    ("long shmem_swap(long *dest, long value, int pe)", "atomics::fetch(CALL, CTX, dest, Swap(value.bits()), pe)"),
    ("void shmem_wait(long *ivar, long cmp_value)", "waits::wait_until(CALL, ivar, waits::NE, cmp_value);"),
    ("void shmem_wait_until(long *ivar, int cmp, long cmp_value)", "waits::wait_until(CALL, ivar, cmp, cmp_value);"),
    ("void shmem_barrier(int PE_start, int logPE_stride, int PE_size, long *pSync)", "collectives::barrier(CALL, SET);"),
    ("void shmem_sync(int PE_start, int logPE_stride, int PE_size, long *pSync)", "collectives::sync(CALL, SET);"),
    // Caches are coherent.
    ("void shmem_clear_cache_inv(void)", ""),
    ("void shmem_set_cache_inv(void)", ""),
    ("void shmem_udcflush(void)", ""),
    ("void shmem_clear_cache_line_inv(void *dest)", "_ = dest"),
    ("void shmem_set_cache_line_inv(void *dest)", "_ = dest"),
    ("void shmem_udcflush_line(void *dest)", "_ = dest"),
];

/// In a name, `#` marks where a width goes.
fn rma() -> Vec<Row> {
    let all = [RMA, SIZES, MEM];
    let data = "T *dest, const T *source";
    let mut rows = vec![
        row(&[RMA], "void p(T *dest, T value, int pe)", "rma::put_one(CALL, CTX, dest, value, pe)"),
        row(&[RMA], "T g(const T *source, int pe)", "rma::get_one(CALL, CTX, source, pe)"),
    ];
    for way in ["put", "get"] {
        rows.push(row(
            &[RMA, SIZES],
            &format!("void i{way}#({data}, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, int pe)"),
            &format!("rma::{way}_strided(CALL, CTX, dest, source, [dst, sst], [1, nelems], pe)"),
        ));
        rows.push(row(
            &[RMA, SIZES],
            &format!(
                "void ib{way}#({data}, ptrdiff_t dst, ptrdiff_t sst, size_t bsize, size_t nblocks, \
                 int pe)"
            ),
            &format!(
                "rma::{way}_strided(CALL, CTX, dest, source, [dst, sst], [bsize, nblocks], pe)"
            ),
        ));
    }
    for (suffix, blocks) in [("", true), ("_nbi", false)] {
        for way in ["put", "get"] {
            rows.push(row(
                &all,
                &format!("void {way}#{suffix}({data}, size_t nelems, int pe)"),
                &format!("rma::{way}::<_, {blocks}>(CALL, CTX, dest, source, nelems, pe)"),
            ));
        }
        let signal = "uint64_t *sig_addr, uint64_t signal, int sig_op";
        rows.push(row(
            &all,
            &format!("void put#_signal{suffix}({data}, size_t nelems, {signal}, int pe)"),
            &format!(
                "rma::put_signal::<_, {blocks}>(CALL, CTX, dest, source, nelems, \
                 (sig_addr, signal, sig_op), pe)"
            ),
        ));
    }
    rows.into_iter().map(Row::remote).collect()
}

/// Types, the operation, and its parameters. Then its names, present and deprecated, for the form
/// that fetches and for the one that does not.
type Amo = ([Types; 2], &'static str, &'static str, [&'static str; 2], [&'static str; 2]);

#[rustfmt::skip]
const AMOS: &[Amo] = &[
    ([EXTENDED_AMO, OLD_EXTENDED_AMO], "Load", "const T *source", ["fetch", "fetch"], ["", ""]),
    ([EXTENDED_AMO, OLD_EXTENDED_AMO], "Swap(value.bits())", "T *dest, T value", ["swap", "swap"], ["set", "set"]),
    ([AMO, OLD_AMO], "CompareSwap { expected: cond.bits(), new: value.bits() }", "T *dest, T cond, T value",
        ["compare_swap", "cswap"], ["", ""]),
    ([AMO, OLD_AMO], "Add(1)", "T *dest", ["fetch_inc", "finc"], ["inc", "inc"]),
    ([AMO, OLD_AMO], "Add(value.bits())", "T *dest, T value", ["fetch_add", "fadd"], ["add", "add"]),
    ([BITWISE_AMO; 2], "And(value.bits())", "T *dest, T value", ["fetch_and", ""], ["and", ""]),
    ([BITWISE_AMO; 2], "Or(value.bits())", "T *dest, T value", ["fetch_or", ""], ["or", ""]),
    ([BITWISE_AMO; 2], "Xor(value.bits())", "T *dest, T value", ["fetch_xor", ""], ["xor", ""]),
];

fn amo_rows(deprecated: bool) -> Vec<Row> {
    let (era, prefix) = if deprecated { (1, "") } else { (0, "atomic_") };
    let mut rows = Vec::new();
    for (types, op, parameters, fetching, plain) in AMOS {
        let word = if parameters.contains("source") { "source" } else { "dest" };
        let mut add = |name: &str, signature: String, call: &str, extra: &str| {
            let body = format!("atomics::{call}(CALL, CTX, {extra}{word}, {op}, pe)");
            rows.extend((!name.is_empty()).then(|| row(&[types[era]], &signature, &body)));
        };
        let (fetching, plain) = (fetching[era], plain[era]);
        add(fetching, format!("T {prefix}{fetching}({parameters}, int pe)"), "fetch", "");
        add(plain, format!("void {prefix}{plain}({parameters}, int pe)"), "apply", "");
        if !deprecated {
            let signature = format!("void atomic_{fetching}_nbi(T *fetch, {parameters}, int pe)");
            add(fetching, signature, "start_fetch", "fetch, ");
        }
    }
    rows
}

fn atomics() -> Vec<Row> {
    amo_rows(false).into_iter().map(Row::remote).collect()
}

fn waits() -> Vec<Row> {
    let one = "(T *ivar, int cmp, T cmp_value)";
    let mut rows = vec![
        row(
            &[WAITED],
            &format!("void wait_until{one}"),
            "waits::wait_until(CALL, ivar, cmp, cmp_value);",
        ),
        row(&[WAITED], &format!("int test{one}"), "waits::test(CALL, ivar, cmp, cmp_value)"),
    ];
    for (verb, blocks, all_returns) in [("wait_until", true, "void"), ("test", false, "int")] {
        for (suffix, operand, operands) in [
            ("", "T cmp_value", "(&raw const cmp_value, 0)"),
            ("_vector", "const T *cmp_values", "(cmp_values, 1)"),
        ] {
            for (which, returns) in [("all", all_returns), ("any", "size_t"), ("some", "size_t")] {
                let (parameter, indices) =
                    if which == "some" { ("size_t *indices, ", ", indices") } else { ("", "") };
                let end = if returns == "void" { ";" } else { "" };
                rows.push(row(
                    &[WAITED],
                    &format!(
                        "{returns} {verb}_{which}{suffix}(T *ivars, size_t nelems, {parameter}\
                         const int *status, int cmp, {operand})"
                    ),
                    &format!(
                        "waits::Set::new(CALL, ivars, nelems, status, cmp, {operands})\
                         .{which}({blocks}{indices}){end}"
                    ),
                ));
            }
        }
    }
    rows.into_iter().map(|row| row.generic(0)).collect()
}

/// The name, the parameters after `source`, and the arguments that pass them on.
const MOVES: [(&str, &str, &str); 5] = [
    ("broadcast", "size_t nelems, int PE_root", "nelems, PE_root"),
    ("collect", "size_t nelems", "nelems"),
    ("fcollect", "size_t nelems", "nelems"),
    ("alltoall", "size_t nelems", "nelems"),
    ("alltoalls", "ptrdiff_t dst, ptrdiff_t sst, size_t nelems", "[dst, sst], nelems"),
];

/// The name, the operation, and the present and deprecated types.
const REDUCTIONS: [(&str, &str, Types, Types); 7] = [
    ("and", "And", BITWISE, OLD_BITWISE),
    ("or", "Or", BITWISE, OLD_BITWISE),
    ("xor", "Xor", BITWISE, OLD_BITWISE),
    ("max", "Max", RMA, OLD_ORDERED),
    ("min", "Min", RMA, OLD_ORDERED),
    ("sum", "Sum", ARITHMETIC, OLD_ARITHMETIC),
    ("prod", "Product", ARITHMETIC, OLD_ARITHMETIC),
];

fn collectives() -> Vec<Row> {
    let data = "shmem_team_t team, T *dest, const T *source";
    let moves = MOVES.map(|(name, parameters, arguments)| {
        let body = format!("collectives::{name}(CALL, team, dest.cast(), source.cast(), size_of::<T>(), {arguments})");
        row(&[RMA, MEM], &format!("int {name}#({data}, {parameters})"), &body)
    });
    let reductions = REDUCTIONS.map(|(name, op, types, _)| {
        let body =
            format!("collectives::reduce(CALL, team, dest, source, nreduce, Reduction::{op})");
        row(&[types], &format!("int {name}_reduce({data}, size_t nreduce)"), &body)
    });
    let scans = [("inscan", true), ("exscan", false)].map(|(name, is_inclusive)| {
        let body = format!("collectives::scan(CALL, team, dest, source, nelems, {is_inclusive})");
        row(&[ARITHMETIC], &format!("int sum_{name}({data}, size_t nelems)"), &body)
    });
    moves.into_iter().chain(reductions).chain(scans).map(|row| row.generic(1)).collect()
}

fn deprecated() -> Vec<Row> {
    let data = "T *dest, const T *source";
    let set = "int PE_start, int logPE_stride, int PE_size";
    let mut rows: Vec<_> = amo_rows(true).into_iter().map(|row| row.generic(0)).collect();
    let wait = "waits::wait_until(CALL, ivar, waits::NE, cmp_value);";
    rows.push(row(&[WAITED], "void wait(T *ivar, T cmp_value)", wait));
    rows.extend(MOVES.map(|(name, parameters, arguments)| {
        let body = format!("collectives::{name}(CALL, SET, dest.cast(), source.cast(), size_of::<T>(), {arguments});");
        row(&[OLD_SIZES], &format!("void {name}#({data}, {parameters}, {set}, long *pSync)"), &body)
    }));
    rows.extend(REDUCTIONS.map(|(name, op, _, types)| {
        row(
            &[types],
            &format!("void {name}_to_all({data}, int nreduce, {set}, T *pWrk, long *pSync)"),
            &format!("_ = pWrk; collectives::reduce(CALL, SET, dest, source, nreduce as usize, Reduction::{op});"),
        )
    }));
    rows
}

fn extensions() -> Vec<Row> {
    let alltoallv = row(
        &[RMA, MEM],
        "int alltoallv#(shmem_team_t team, T *dest, const size_t *dest_nelems, \
         const size_t *dest_displs, const T *source, const size_t *source_nelems, \
         const size_t *source_displs)",
        "collectives::alltoallv(CALL, team, (dest.cast(), dest_nelems, dest_displs), \
         (source.cast(), source_nelems, source_displs), size_of::<T>())",
    );
    vec![Row { prefix: "shmemx", ..alltoallv.generic(1) }]
}
