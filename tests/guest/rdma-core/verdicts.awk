# Turns the verbose output of Python's unittest into lines of `TEST VERDICT [REASON]`.

/^=====/ { details = 1 }
/^Ran [0-9]+ tests? in/ { ran = $2 }
details { next }

match($0, /\(tests\.test_[A-Za-z0-9_.]+\)/) {
    test = substr($0, RSTART + 7, RLENGTH - 8)
    if (!(test in verdict)) {
        order[++tests] = test
        verdict[test] = "failed no verdict"
    }
}
# A test with subtests has several verdicts, and the worst counts.
/(^|\.\.\. )(FAIL|ERROR)$/ { verdict[test] = "failed" }
verdict[test] == "failed" { next }
/(^|\.\.\. )ok$/ { verdict[test] = "passed" }
match($0, /(^|\.\.\. )skipped .*/) { verdict[test] = substr($0, index($0, "skipped ")) }

END {
    for (i = 1; i <= tests; i++)
        print order[i], verdict[order[i]]
    if (!ran || ran != tests) {
        print "unittest ran", ran + 0, "tests but named", tests + 0 >"/dev/stderr"
        exit 1
    }
}
