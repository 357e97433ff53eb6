# What the tests need. GoogleMock 1.12 is the first whose matchers take a std::span.
unisono_find(GTest 1.12)
if(NOT GTest_FOUND)
  unisono_download(googletest google/googletest v1.14.0 INSTALL_GTEST)
elseif(NOT TARGET GTest::gmock_main)
  message(FATAL_ERROR "The tests need GoogleMock. Install libgmock-dev, or pass -DBUILD_TESTING=OFF")
endif()

find_package(rapidcheck CONFIG QUIET)  # It has no version numbers.
if(NOT rapidcheck_FOUND)
  message(FATAL_ERROR "The tests need RapidCheck. Install librapidcheck-dev, or pass -DBUILD_TESTING=OFF")
endif()
