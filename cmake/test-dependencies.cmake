# What the tests need. These are never downloaded, since the library builds without them.
find_package(GTest 1.11 CONFIG QUIET)
find_package(rapidcheck CONFIG QUIET)  # It has no version numbers.

set(missing)
if(NOT GTest_FOUND OR NOT TARGET GTest::gmock_main)
  list(APPEND missing "GoogleTest and GoogleMock 1.11 or later (libgtest-dev, libgmock-dev)")
endif()
if(NOT rapidcheck_FOUND)
  list(APPEND missing "RapidCheck (librapidcheck-dev)")
endif()
if(missing)
  list(JOIN missing " and " missing)
  message(FATAL_ERROR "The tests need ${missing}. Install that, or pass -DBUILD_TESTING=OFF")
endif()
