# Usage: awk -v transport=NAME -f compare.awk expected RXE_VERDICTS OUR_VERDICTS
# Fails if we fail a test, or skip one that rxe passes, and `expected` does not say why.

FNR == 1 { file++ }

file == 1 && /^[^#]/ && ($1 == transport || $1 == "both") {
    rules++
    rule_verdict[rules] = $2
    rule_tests[rules] = $3
}

file == 2 {
    rxe[$1] = $2
    count["rxe", $2]++
}

file == 3 {
    count["ours", $2]++
    if ($2 == "passed" || ($2 == "skipped" && rxe[$1] != "passed"))
        next
    for (rule = 1; rule <= rules; rule++) {
        if ($2 == rule_verdict[rule] && $1 ~ rule_tests[rule]) {
            used[rule]++
            next
        }
    }
    print "unexplained, where rxe " rxe[$1] ":", $0
    wrong++
}

END {
    for (rule = 1; rule <= rules; rule++) {
        if (used[rule]) {
            print "note:", used[rule], rule_verdict[rule], "as expected:", rule_tests[rule]
        } else {
            print "expected, but not", rule_verdict[rule] ":", rule_tests[rule]
            wrong++
        }
    }
    summarise("ours", transport)
    summarise("rxe", "rxe")
    exit wrong || !count["ours", "passed"] || !count["rxe", "passed"]
}

function summarise(who, name) {
    printf "note: %s passes %d, fails %d and skips %d\n", name,
        count[who, "passed"], count[who, "failed"], count[who, "skipped"]
}
